"""How other hosts reach this one, and whether its own name would tell them.

A library such as gloo looks up its host's name, and sends its peers the address. Debian and Ubuntu
put that name in /etc/hosts as 127.0.1.1, at which each peer finds only itself.
"""

import asyncio
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from pyrun.orted.system.threads import in_thread
from pyrun.protocol.addresses import is_loopback, own_addresses

_TO_LOOK_UP = 0.5  # Seconds. A launch does not wait for a name server that is down.


def outward_address(links: Iterable[str]) -> str:
    """Of our ends of the links to other daemons, one that other hosts reach; or nothing."""
    return next((each for each in links if each and not is_loopback(each)), "")


async def interface_for_peers(links: Iterable[str]) -> str:
    """The interface that libraries must be told to use; nothing if the host's name will do."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_TO_LOOK_UP):
            if outward_address([await in_thread(named_address)]):
                return ""
    return interface_of(outward_address(links))


def interface_of(address: str) -> str:
    with suppress(OSError):  # A sandbox without netlink.
        return next((name for name, own in own_addresses() if own == address), "")
    return ""


def named_address() -> str:
    """As gloo finds it: the first address of this host's name that can be bound; or nothing."""
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(os.uname().nodename, 0, type=socket.SOCK_STREAM)
        for family, kind, _, _, address in found:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return ""
