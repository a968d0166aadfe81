"""Gives each rank a socket for PMI, or a port. The protocol is loaded when a first byte comes."""

import _socket
import asyncio
from typing import TYPE_CHECKING

from pyrun.orted.inside.orders import PMI_FD
from pyrun.orted.wireup.dialects import WireupJob, WireupRank

if TYPE_CHECKING:
    from pyrun.orted.wireup.pmi.port import PmiPort
    from pyrun.orted.wireup.pmi.server import PmiServer
    from pyrun.orted.wireup.pmi.wire import PmiCommand
    from pyrun.orted.wireup.pmi.wire2 import StreamParser


class PmiDialect:
    def __init__(self, local_job: WireupJob) -> None:
        self._local_job = local_job
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, _socket.socket] = {}
        self._server: PmiServer | None = None
        self._port: PmiPort | None = None

    def attach(self, rank: WireupRank, variables: dict[str, str]) -> int | None:
        if "pmi" in self._local_job.launch.spec.no_env:
            return None
        # Libraries take PMI_FD if it is set, even if it has been closed. So a rank gets only one.
        program = self._local_job.programs[rank.seat.app]
        if program.closes_descriptors or self._local_job.launch.spec.pmi_port:
            from pyrun.orted.wireup.pmi.port import PmiPort

            self._port = self._port or PmiPort(self._local_job, self._admit)
            variables |= self._port.variables(rank.rank)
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
        if self._port:
            self._port.close()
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
        self._serving().receive(rank, data)

    def _admit(
        self, rank: int, connection: _socket.socket, parser: "StreamParser", request: "PmiCommand"
    ) -> None:
        """A script may run one MPI program after another, but a rank is only one at a time."""
        if rank in self._sockets:
            self._read(rank)
        local = self._local_job.ranks[rank]
        if local.exit or (rank in self._sockets and local.in_mpi):
            connection.close()
            return
        self.hang_up(rank)
        self._sockets[rank] = connection
        self._local_job.scope.add_reader(connection.fileno(), self._read, rank)
        self._serving().resume(rank, parser, request)

    def _serving(self) -> "PmiServer":
        if self._server is None:
            from pyrun.orted.wireup.pmi.server import PmiServer

            self._server = PmiServer(self._local_job, self)
        return self._server
