"""Gives each rank a socket for PMI-1. The protocol is loaded when a first byte comes from one."""

import _socket
import asyncio
from typing import TYPE_CHECKING

from pyrun.orted.inside.orders import PMI_FD
from pyrun.orted.wireup.dialects import WireupJob, WireupRank

if TYPE_CHECKING:
    from pyrun.orted.wireup.pmi.server import PmiServer


class PmiDialect:
    def __init__(self, local_job: WireupJob) -> None:
        self._local_job = local_job
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, _socket.socket] = {}
        self._server: PmiServer | None = None

    def attach(self, rank: WireupRank, variables: dict[str, str]) -> int | None:
        if "pmi" in self._local_job.launch.spec.no_env:
            return None
        ours, theirs = _socket.socketpair()
        self._sockets[rank.rank] = ours
        self._local_job.scope.add_reader(ours.fileno(), self._read, rank.rank)
        variables["PMI_FD"] = str(PMI_FD)
        return theirs.detach()

    def rank_ended(self, rank: WireupRank) -> None:
        if rank.rank in self._sockets:
            self._read(rank.rank)  # An abort is not answered, so a rank does not wait for it.
            self.hang_up(rank.rank)

    def close(self) -> None:
        for rank in list(self._sockets):
            self.hang_up(rank)
        if self._server:
            self._server.close()

    def write(self, rank: int, data: bytes) -> bool:
        """Returns False if the rank asks and asks, and does not read the answers."""
        if rank not in self._sockets:
            return True
        try:
            sent = self._sockets[rank].send(data, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # Else it has ended, which is no matter.
        return sent == len(data)

    def hang_up(self, rank: int) -> None:
        if connection := self._sockets.pop(rank, None):
            self._loop.remove_reader(connection.fileno())
            connection.close()

    def _read(self, rank: int) -> None:
        try:
            data = self._sockets[rank].recv(1 << 16, _socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.hang_up(rank)
            return
        if self._server is None:
            from pyrun.orted.wireup.pmi.server import PmiServer

            self._server = PmiServer(self._local_job, self)
        self._server.receive(rank, data)
