"""Whether this node reaches its peers on a port that the kernel picks, as MPI libraries do."""

import asyncio
import os
import socket

from pyrun.orted.diagnose.observed import ObservedNode
from pyrun.protocol.addresses import is_loopback, own_addresses
from pyrun.protocol.check import CONNECT_TIME, INSPECT_TIME, MOST_PEERS, Finding

_REMEDY = "Let the hosts reach each other's TCP ports, or choose another network with --interface."


def open_port(daemon: ObservedNode) -> tuple[str, int]:
    """Nothing is ever accepted or read there: the kernel's handshake is all that peers need."""
    known = daemon.link_addresses
    if not daemon.pretend:
        known += [address for _, address in own_addresses()]
    address = next((each for each in known if each and not is_loopback(each)), "127.0.0.1")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=2 * MOST_PEERS)
    asyncio.get_running_loop().call_later(INSPECT_TIME + CONNECT_TIME, listener.close)
    return address, listener.getsockname()[1]


async def try_peers(name: str, ports: dict[str, tuple[str, int]], timeout: float) -> list[Finding]:
    """The peers are spread evenly over the others, so that each host is tried equally often."""
    hosts = list(ports)
    own = hosts.index(name)
    others = hosts[own + 1 :] + hosts[:own]
    count = min(len(others), MOST_PEERS)

    async def attempt(peer: str) -> Finding | None:
        try:
            async with asyncio.timeout(timeout):
                _, writer = await asyncio.open_connection(*ports[peer])
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else "no answer"
            return Finding("network", "failed", reason, _REMEDY, peer)
        writer.close()
        return None

    peers = (others[index * len(others) // count] for index in range(count))
    return list(filter(None, await asyncio.gather(*map(attempt, peers))))
