"""All that the rank API uses of the node daemon and of its jobs."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from pyrun.orted.tree.exchange import Exchange
from pyrun.orted.wireup.collectives import Collectives
from pyrun.protocol.report import RankExit
from pyrun.protocol.tree import Launch


class ServedRank(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def exit(self) -> RankExit | None: ...


class ServedJob(Protocol):
    @property
    def job(self) -> int: ...
    @property
    def launch(self) -> Launch: ...
    @property
    def daemon(self) -> "ServingNode": ...
    @property
    def ranks(self) -> Mapping[int, ServedRank]: ...
    @property
    def collectives(self) -> Collectives: ...
    def abort(self, rank: int, status: int, message: str, /) -> None: ...


class ServingNode(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def exchange(self) -> Exchange: ...
    @property
    def local_jobs(self) -> Mapping[int, ServedJob]: ...
    @property
    def on_leave(self) -> list[Callable[[], Awaitable[object]]]: ...
