"""Which of a job's ranks on this node have failed, how and when. The head is told at once.

Each rank fails only once, and none after we began to stop it.
"""

import signal
from collections.abc import Callable
from typing import Protocol

from pyrun.orted.node.launch import LocalRank
from pyrun.orted.node.output import OutputReader
from pyrun.orted.system import procfs
from pyrun.protocol.report import Failure, FailureKind, RankExit
from pyrun.protocol.tree import Launch


class NodeClock(Protocol):
    name: str
    clock_offset: float  # From this host's clock to the head's.

    def now(self) -> float: ...


class FailureLog:
    def __init__(
        self, launch: Launch, node: NodeClock, output: OutputReader, tell: Callable[[Failure], None]
    ) -> None:
        self.failures: list[Failure] = []
        self._job, self._keep_going = launch.job, launch.spec.keep_going
        self._node = node
        self._output = output
        self._tell = tell
        self._stopping = False
        self._stopped_at = float("inf")
        self._senders: dict[int, str] = {}  # By signal, of those that the whole job has had.
        self._oom_kills = procfs.recent_oom_kills()

    def note_stop(self) -> None:
        self._stopping = True
        self._stopped_at = min(self._stopped_at, self._node.now())

    def note_signal(self, number: int, sender: str) -> None:
        self._senders[number] = sender

    def fail(
        self,
        kind: FailureKind,
        status: int,
        rank: LocalRank | None = None,
        detail: str = "",
        remedy: str = "",
    ) -> None:
        failure = Failure(
            kind, status, self._node.now(), self._job, [], [self._node.name], 0, 0, detail, remedy
        )
        if rank:
            if rank.failed or (rank.exit.stopped if rank.exit else self._stopping):
                return
            rank.failed = True
            failure = failure.replace(ranks=[rank.rank], pid=rank.pid, tail=self._tail(rank))
            if rank.exit:
                failure = failure.replace(
                    time=rank.exit.ended, signal=max(-rank.exit.returncode, 0)
                )
        self._record(failure)

    def foretold(
        self, rank: LocalRank, raised: bool, status: int, when: float, text: bytes
    ) -> None:
        """A Python rank failed at `when`, by this host's clock, and is on its way out."""
        when += self._node.clock_offset
        if rank.failed or when > self._stopped_at:
            return
        rank.failed = rank.foretold = True
        tail = self._tail(rank)
        if raised:
            tail = text or tail
        elif not tail.endswith(text):  # The interpreter has yet to print sys.exit's message.
            tail += text
        kind: FailureKind = "exception" if raised else "exit"
        where = self._job, [rank.rank], [self._node.name], rank.pid
        self._record(Failure(kind, status, when, *where, tail=tail))

    def exited(self, rank: LocalRank, done: RankExit) -> None:
        code = done.returncode
        if sender := self._senders.get(-code):
            self.fail("signal", 128 - code, rank, f"That signal was sent to the job {sender}.")
        elif code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not done.stopped:
            from pyrun.orted.diagnose import oom

            # The second is how a wrapper script tells of its program's end.
            evidence = oom.explain_sigkill(rank.pid if code < 0 else 0, self._oom_kills)
            self.fail("signal" if code < 0 else "exit", 128 + signal.SIGKILL, rank, *evidence)
        elif code < 0:
            self.fail("signal", 128 - code, rank)
        elif code > 0:
            self.fail("exit", code, rank)
        elif rank.in_mpi:
            self.fail("unfinalized", 1, rank)

    def deserted(self, rank: LocalRank, place: str) -> None:
        """Others wait in that place for a rank that has exited."""
        if self._stopping or any(failure.kind == "deserted" for failure in self.failures):
            return
        if rank.failed and not self._keep_going:
            return  # The job is about to be stopped for that.
        rank.failed = False
        self.fail("deserted", 1, rank, f"Other ranks wait for it in {place}.")

    def _record(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._tell(failure)

    def _tail(self, rank: LocalRank) -> bytes:
        if rank.stderr is None:
            return b""
        self._output.drain(rank.stderr)
        return rank.stderr.tail
