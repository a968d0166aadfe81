"""What every job gets of the rank API: the way to a socket. The rest loads when it is used."""

from typing import TYPE_CHECKING

from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol import local

if TYPE_CHECKING:
    from pyrun.orted.wireup.python.interfaces import ServedJob, ServedRank, ServingNode
    from pyrun.orted.wireup.python.server import RankServer


class RankSocket:
    """One daemon's socket for the ranks of all its jobs."""

    def __init__(self, daemon: "ServingNode") -> None:
        self.variable = local.RankAccess.new_text()
        self._access = local.RankAccess(self.variable)
        self.server: RankServer | None = None
        self._daemon = daemon
        listener = local.listen("node", self._access.node)
        self._acceptor = Acceptor(listener, lambda new: self.open().admit(new), rationed=False)
        daemon.on_leave.append(self._close)

    async def _close(self) -> None:
        self._acceptor.close()
        del _sockets[self._daemon]

    def open(self) -> "RankServer":
        from pyrun.orted.wireup.python.server import RankServer

        self.server = self.server or RankServer(self._daemon, self._access)
        return self.server


_sockets: dict["ServingNode", RankSocket] = {}


def _socket_of(daemon: "ServingNode") -> RankSocket:
    if daemon not in _sockets:
        _sockets[daemon] = RankSocket(daemon)
    return _sockets[daemon]


def install(daemon: "ServingNode") -> None:
    """Another daemon calls about a rank here, before any of them has connected."""
    _socket_of(daemon).open()


class RankApi:
    def __init__(self, local_job: "ServedJob") -> None:
        self._job = local_job.job
        self._socket = _socket_of(local_job.daemon)

    def attach(self, rank: "ServedRank", variables: dict[str, str], /) -> None:
        variables[local.RANK_SOCKET_VARIABLE] = self._socket.variable

    def rank_ended(self, rank: "ServedRank", /) -> None:
        if self._socket.server:
            self._socket.server.rank_ended(self._job, rank.rank)

    def close(self) -> None:
        if self._socket.server:
            self._socket.server.forget(self._job)
