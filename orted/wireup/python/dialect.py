"""What every job gets of the rank API: the way to a socket. The rest loads when it is used."""

import asyncio
from typing import TYPE_CHECKING

from pyrun.protocol import local

if TYPE_CHECKING:
    from pyrun.orted.wireup.dialects import WireupJob, WireupNode, WireupRank
    from pyrun.orted.wireup.python.server import Server


class Listener:
    """One daemon's socket for the ranks of all its jobs."""

    def __init__(self, daemon: "WireupNode") -> None:
        self.variable = local.RankAccess.new_text()
        self._access = local.RankAccess(self.variable)
        self.server: Server | None = None
        self._daemon = daemon
        self._listener = local.listen("node", self._access.node)
        asyncio.get_running_loop().add_reader(self._listener, self.open)

    def open(self) -> None:
        from pyrun.orted.wireup.python.server import Server

        if self.server is None:
            asyncio.get_running_loop().remove_reader(self._listener)
            self.server = Server(self._daemon, self._listener, self._access)


_doors: dict["WireupNode", Listener] = {}


def _door_of(daemon: "WireupNode") -> Listener:
    if daemon not in _doors:
        _doors[daemon] = Listener(daemon)
    return _doors[daemon]


def install(daemon: "WireupNode") -> None:
    """Another daemon calls about a rank here, before any of them has connected."""
    _door_of(daemon).open()


class RankApi:
    def __init__(self, local_job: "WireupJob") -> None:
        self._job = local_job.job
        self._listener = _door_of(local_job.daemon)

    def attach(self, rank: "WireupRank", variables: dict[str, str], /) -> None:
        variables[local.RANK_SOCKET_VARIABLE] = self._listener.variable

    def rank_ended(self, rank: "WireupRank", /) -> None:
        if self._listener.server:
            self._listener.server.rank_ended(self._job, rank.rank)

    def close(self) -> None:
        if self._listener.server:
            self._listener.server.forget(self._job)
