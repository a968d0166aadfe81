"""The ports on which a job's rank 0 may serve, for PyTorch and for JAX. Its node holds them.

A port that we choose is bound, but not listened on: the kernel gives it to nobody else, yet a rank
that sets SO_REUSEADDR, as servers do, can listen on it. So that no two jobs get a port that users
ask for, each port also has a lock: a unix socket in the abstract namespace, which all daemons of a
host share.
"""

import asyncio
import errno
import socket
from collections.abc import Awaitable
from contextlib import ExitStack, suppress

from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.addresses import is_own_address
from pyrun.protocol.services import Port, ReservePort, wants_ports
from pyrun.protocol.tree import Launch

_TO_LOOK_UP = 5.0  # Seconds.


class Ports:
    def __init__(self) -> None:
        self.held: dict[int, ExitStack] = {}  # By job.

    def serve(self, request: ReservePort, call: Incoming) -> Awaitable[Port] | None:
        ports = self._reserve(request.job, request.wanted)
        if request.address:
            return _with_address(ports, request.address)
        call.reply(ports)
        return None

    def complete(self, launch: Launch) -> Launch:
        """A job on this node alone comes without ports, which saves it a round trip."""
        if not launch.master_port and len(launch.map.hosts) == 1 and wants_ports(launch.spec):
            with suppress(OSError):  # Most programs need none.
                ports = self._reserve(launch.job, 0)
                return launch.replace(master_port=ports.number, jax_port=ports.jax)
        return launch

    def release(self, job: int) -> None:
        if sockets := self.held.pop(job, None):
            sockets.close()

    def _reserve(self, job: int, wanted: int) -> Port:
        self.release(job)
        sockets = self.held[job] = ExitStack()
        number = wanted if wanted and _claim(sockets, wanted) else _choose(sockets)
        return Port(number, _choose(sockets))


def _choose(sockets: ExitStack) -> int:
    while True:
        holder = sockets.enter_context(socket.socket())
        holder.bind(("", 0))
        number: int = holder.getsockname()[1]
        if _lock(sockets, number):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return number
        holder.close()


def _claim(sockets: ExitStack, number: int) -> bool:
    """It is left unbound: a program that was told its port may use it in any way."""
    with socket.socket() as probe:
        # The connections of the last run linger on its port for a minute, and are no obstacle.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", number))
        except OSError:
            return False
    return _lock(sockets, number)


def _lock(sockets: ExitStack, number: int) -> bool:
    try:
        sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(
            f"\0pyrun/port/{number}"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    return True


async def _with_address(ports: Port, address: str) -> Port:
    try:
        async with asyncio.timeout(_TO_LOOK_UP):
            return ports.replace(has_address=await in_thread(is_own_address, address))
    except TimeoutError:
        return ports
