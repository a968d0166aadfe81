"""What a dialect sees of its node, of its job and of the job's ranks there.

A dialect is a way in which ranks talk to their node daemon. Every rank is offered all of them.
A dialect runs its callbacks in the job's scope, and touches no path of the user's on the loop.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.programs import Program
from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.exchange import Exchange
from pyrun.orted.wireup.collectives import Collectives
from pyrun.protocol.jobmap import Seat
from pyrun.protocol.report import FailureKind, RankExit
from pyrun.protocol.tree import Launch


class WireupRank(Protocol):
    seat: Seat
    rank: int
    local_rank: int
    pid: int  # 0 until it is known.
    exit: RankExit | None
    connected: bool  # A dialect sets this when the rank's MPI library first reaches it,
    in_mpi: bool  # and this between init and finalize.
    foretold: bool  # It told of its failure itself, ahead of its exit.


class WireupNode(Protocol):
    name: str
    exchange: Exchange
    on_leave: list[Callable[[], Awaitable[object]]]  # Awaited before the daemon exits.

    @property
    def local_jobs(self) -> Mapping[int, "WireupJob"]: ...


class WireupJob(Protocol):
    job: int
    launch: Launch
    command: LocalCommand
    programs: dict[int, Program]  # By app, for those that run here, once ranks are attached.
    collectives: Collectives
    scope: Scope
    stopping: bool
    ended: bool
    forked: bool  # Its ranks come from a warm process.

    @property
    def daemon(self) -> WireupNode: ...

    @property
    def ranks(self) -> Mapping[int, WireupRank]: ...

    @property
    def dialects(self) -> Sequence[object]: ...

    @property
    def shepherd_pid(self) -> int | None:
        """All the job's processes here are below this one."""

    def fail(
        self, kind: FailureKind, status: int, rank: int | None, detail: str, remedy: str = ""
    ) -> None: ...

    def abort(self, rank: int, status: int, message: str = "") -> None: ...

    def foretell(self, rank: int, raised: bool, status: int, when: float, text: bytes) -> None: ...

    def imports_are_slow(self) -> None: ...

    def debug(self, rank: int, pid: int, pty: int, news: int) -> None: ...

    def say(self, rank: int, text: bytes) -> None: ...

    def remove_at_end(self, starts: list[str]) -> None: ...
