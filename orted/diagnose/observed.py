"""What a diagnosis sees of its node, of the jobs there and of their ranks."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.tree.children import Children
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol.report import RankExit


class RankStream(Protocol):
    descriptor: int  # -1 after its end.
    terminal: str  # The path of the rank's end, if it is a pty.
    held: bytearray | None  # If set, it takes all that is read, until `resume`.


class JobOutput(Protocol):
    """Its methods take the streams of the job's own ranks."""

    def drain(self, stream: Any, /) -> None: ...

    def catch_up(self, stream: Any, /) -> None: ...

    def resume(self, stream: Any, data: bytes, /) -> None: ...


class Barriers(Protocol):
    @property
    def pooled(self) -> Collection[str]: ...

    def absent(self) -> dict[str, list[int]]: ...


class ObservedRank(Protocol):
    rank: int
    pid: int  # 0 until it has started.
    exit: RankExit | None
    connected: bool  # Its MPI library has reached us.

    @property
    def stderr(self) -> RankStream | None: ...


class ObservedJob(Protocol):
    job: int
    command: LocalCommand

    @property
    def ranks(self) -> Mapping[int, ObservedRank]: ...

    @property
    def output(self) -> JobOutput: ...

    @property
    def collectives(self) -> Barriers: ...

    @property
    def shepherd_pid(self) -> int | None:
        """All the job's processes here are below this one."""

    @property
    def preloading_pid(self) -> int | None:
        """That of the warm process, while it keeps the job's ranks from starting."""


class ObservedNode(Protocol):
    name: str
    cores: int
    exchange: Exchange
    children: Children
    pretend: bool  # All nodes of the universe are on this machine.

    @property
    def link_addresses(self) -> list[str]: ...

    def now(self) -> float:
        """The time on the head's clock."""

    @property
    def local_jobs(self) -> Mapping[int, ObservedJob]: ...
