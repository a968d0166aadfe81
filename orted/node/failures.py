"""Which of a job's ranks on this node have failed, how and when. The head is told at once.

Only the news of a Python rank that is still on its way out waits for its exit, which is when other
launchers see it: programs count on that time, as when all ranks raise and rank 0 saves first.
Each rank fails only once, and none after we began to stop it, unless it crashes. Where a rank
crashed, and what the ranks said, is found out afterwards, for the report.
"""

import asyncio
import errno
import resource
import signal
import time
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Protocol

from pyrun.orted.node.launch import LocalRank, Starter, StartError
from pyrun.orted.node.output import OutputReader, Stream
from pyrun.orted.system import procfs
from pyrun.orted.system.limits import out_of_processes
from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.scope import Scope
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import REFUSED, PyrunError
from pyrun.protocol.report import Failure, FailureKind, RankExit
from pyrun.protocol.tree import Launch

if TYPE_CHECKING:
    from pyrun.orted.diagnose.crash.analysis import Analysis
    from pyrun.orted.diagnose.crash.traces import Traces
    from pyrun.orted.diagnose.stuck_finalize import PrintedTraceback
    from pyrun.protocol.crash import Reason

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)  # No stop leads to these.
_CRASHES = (*_FAULTS, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS)
# What a backtrace has, if a rank printed one and then exited with a status of its own.
_SIGNS_OF_A_BACKTRACE = (
    *(b"acktrace", b"*** Process received signal"),
    *(b"Fatal Python error", b"ERROR: AddressSanitizer"),
)
_TO_EXIT = 3.0  # Seconds. PyTorch takes about one to shut down; a thread may keep a rank for ever.
_TRACEBACK = b"Traceback (most recent call last):\n"


class NodeClock(Protocol):
    name: str
    clock_offset: float  # From this host's clock to the head's.

    def now(self) -> float: ...


class FailureLog:
    def __init__(
        self,
        launch: Launch,
        node: NodeClock,
        command: LocalCommand,
        starter: Starter,
        output: OutputReader,
        scope: Scope,
        tell: Callable[[Failure], None],
    ) -> None:
        self.failures: list[Failure] = []
        self._job, self._keep_going = launch.job, launch.spec.keep_going
        self._spec = launch.spec
        self._node = node
        self._output = output
        self._tell = tell
        self._untold: list[Failure] = []
        self._due: asyncio.TimerHandle | None = None
        self._stopping = False
        self._stopped_at = float("inf")
        self._senders: dict[int, str] = {}  # By signal, of those that the whole job has had.
        self._oom_kills = procfs.recent_oom_kills()
        self._command, self._starter, self._scope = command, starter, scope
        self._analysis: Analysis | None = None
        self._examining: list[asyncio.Task[None]] = []
        self._shipped: dict[str, IO[bytes]] = {}
        self._waiting: asyncio.Task[None] | None = None
        self._tracebacks: dict[Stream, tuple[PrintedTraceback, asyncio.Task[None]]] = {}
        self._traces: Traces | None = None
        if launch.spec.backtrace:
            from pyrun.orted.diagnose.crash import traces

            self._traces = traces.Traces(launch, node.name, scope)

    async def hold_shipped(self) -> None:
        """Call it once the files of --ship are here, before any rank starts."""
        if self._starter.scratch:
            from pyrun.orted.diagnose.crash.shipped import hold, release

            self._shipped = await in_thread(hold, *self._starter.scratch, undo=release)

    def note_stop(self) -> None:
        self._stopping = True
        self._stopped_at = min(self._stopped_at, self._node.now())
        self._tell_all()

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
            stopped = self._stopping
            if rank.exit:
                stopped = rank.exit.stopped and -rank.exit.returncode not in _FAULTS
            if rank.failed or stopped:
                return
            rank.failed = True
            failure = failure.replace(ranks=[rank.rank], pid=rank.pid, tail=self._tail(rank))
            if rank.exit:
                failure = failure.replace(
                    time=rank.exit.ended, signal=max(-rank.exit.returncode, 0)
                )
        self._record(failure, stdout=self._stdout_tail(rank) if rank else b"")
        self._tell_all()
        if rank and kind in ("signal", "exit", "abort") and failure.signal not in self._senders:
            self._examine(rank, failure)

    def could_not_start(self, error: StartError | PyrunError | OSError) -> None:
        if isinstance(error, OSError) and error.errno == errno.EAGAIN:
            error = out_of_processes()
        elif isinstance(error, OSError):
            error = PyrunError(f"Cannot start the ranks: {error.strerror}.")
        if isinstance(error, StartError):
            self.fail("start", error.args[0], None, *error.args[1:])
        else:
            self.fail("start", REFUSED, None, error.message, error.remedy)

    def foretold(
        self, rank: LocalRank, raised: bool, status: int, when: float, text: bytes
    ) -> None:
        """A Python rank failed at `when`, by this host's clock, and is on its way out."""
        when += self._node.clock_offset
        if rank.failed or when > self._stopped_at:
            return
        rank.failed = rank.foretold = True
        tail, interpreter = self._tail(rank), b""
        if raised:
            interpreter, _, text = text.partition(b"\0")
            tail = text or tail
        elif not tail.endswith(text):  # The interpreter has yet to print sys.exit's message.
            tail += text
        kind: FailureKind = "exception" if raised else "exit"
        where = self._job, [rank.rank], [self._node.name], rank.pid
        self._record(Failure(kind, status, when, *where, tail=tail), interpreter.decode())
        if rank.exit or self._stopping:
            self._tell_all()
        else:
            self._due = self._due or self._scope.call_later(_TO_EXIT, self._tell_all)

    def printed(self, rank: LocalRank, stream: Stream, data: bytes) -> None:
        """A Python that lacks our hook tells of an uncaught exception only by its traceback."""
        if not rank.in_mpi or rank.failed or rank.seat.app in self._starter.hooked:
            return
        start = data.rfind(_TRACEBACK)
        if start >= 0:
            from pyrun.orted.diagnose.stuck_finalize import PrintedTraceback

            if stream in self._tracebacks:
                self._tracebacks[stream][1].cancel()
            traceback = PrintedTraceback()
            watch = self._scope.create_task(self._fail_if_stuck(rank, traceback))
            self._tracebacks[stream] = traceback, watch
        if stream in self._tracebacks:
            self._tracebacks[stream][0].add(data[max(start, 0) :])

    async def _fail_if_stuck(self, rank: LocalRank, traceback: "PrintedTraceback") -> None:
        def in_mpi() -> bool:
            return rank.in_mpi and not (rank.exit or self._stopping)

        if rank.pid and await traceback.leaves_stuck(rank.pid, in_mpi):
            self.foretold(rank, True, 1, traceback.time, b"\0" + traceback.text)
            self._tell_all()

    def exited(self, rank: LocalRank, done: RankExit) -> None:
        if rank.foretold:
            self._tell_all()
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

    def when_examined(self, then: Callable[[], None]) -> None:
        """No process is left. Calls `then` once the failures have their crashes."""
        if not self._analysis:
            then()
            return
        found = self._analysis.found

        async def wait() -> None:
            await asyncio.wait(self._examining)
            self.failures[:] = [
                each.replace(crash=found.pop(each.ranks[0], None)) if each.ranks else each
                for each in self.failures
            ]
            then()

        self._waiting = self._scope.create_task(wait())

    def hurry(self) -> None:
        """The user will not wait: report what is known by now."""
        for task in self._examining:
            task.cancel()

    def close(self) -> None:
        self.hurry()
        if self._due:
            self._due.cancel()
        if self._waiting:
            self._waiting.cancel()
        for _, watch in self._tracebacks.values():
            watch.cancel()
        while self._shipped:
            self._shipped.popitem()[1].close()
        if self._traces:
            self._traces.close()

    def reasons(self) -> "list[Reason]":
        """What ranks here said at their end, if it reads like the reason for a failure."""
        if not (self.failures or self._stopping):
            return []
        from pyrun.orted.diagnose.reasons import BEFORE, error_in
        from pyrun.protocol.crash import Reason, first_reasons

        trouble = min([self._stopped_at, *(each.time for each in self.failures)])
        to_heads_clock, found = self._node.now() - time.monotonic(), []
        for rank in self._starter.ranks:
            who = self._job, rank.rank, self._node.name, rank.pid, rank.failed
            for stream in filter(None, (rank.stderr, rank.stdout)):
                if rank.failed or not rank.local_rank:  # It takes no credit, so not for all.
                    self._output.drain(stream)
                when = stream.tail_time + to_heads_clock
                if (rank.failed or when > trouble - BEFORE) and (text := error_in(stream.tail)):
                    if stream is rank.stdout:
                        found.append(Reason(*who, when, "stdout", text))
                    elif rank.failed or when < self._stopped_at:  # Else it may be our doing.
                        found.append(Reason(*who, when, "stderr", text))
                    break
        return first_reasons(found)

    def _examine(self, rank: LocalRank, failure: Failure) -> None:
        number = failure.status - 128 if failure.kind != "abort" else 0  # As a shell passes it on.
        number = number if number in _CRASHES else 0
        trace = self._traces.of(rank.rank) if self._traces else None
        printed = any(sign in failure.tail for sign in _SIGNS_OF_A_BACKTRACE)
        if not number and (failure.signal or not (printed or trace)):
            return
        from pyrun.orted.diagnose.crash.analysis import Analysis, Remains

        starter, app = self._starter, rank.seat.app
        if not self._analysis:
            variables = self._command.env | starter.apps[app].env
            self._analysis = Analysis(
                variables.get("PATH", ""),
                self._spec.backtrace,
                self._spec.limits.get(resource.RLIMIT_CORE, (0, 0))[0] != 0,
                self._shipped,
            )
        started = rank.started - self._node.clock_offset
        where = starter.programs[app].path, starter.apps[app].cwd
        wrapped = any(wrap.covers(rank.rank) for wrap in starter.apps[app].wraps)
        tool = "--wrap" if wrapped else "--gdb" * (rank.rank in starter.gated)
        remains = Remains(rank.pid, number, started, failure.tail, trace, *where, tool)
        self._examining.append(self._scope.create_task(self._analysis.examine(rank.rank, remains)))

    def _record(self, failure: Failure, interpreter: str = "", stdout: bytes = b"") -> None:
        if (failure.tail or stdout) and not failure.remedy:
            from pyrun.orted.diagnose.advice import remedy_for

            remedy = remedy_for(failure.tail, self._spec, interpreter, stdout)
            failure = failure.replace(remedy=remedy)
        self.failures.append(failure)
        self._untold.append(failure)

    def _tell_all(self) -> None:
        if self._due:
            self._due.cancel()
        untold, self._untold, self._due = self._untold, [], None
        for failure in untold:
            self._tell(failure)

    def _stdout_tail(self, rank: LocalRank) -> bytes:
        if rank.stdout is None:
            return b""
        self._output.drain(rank.stdout)
        return rank.stdout.tail

    def _tail(self, rank: LocalRank) -> bytes:
        if rank.stderr is None:
            return b""
        self._output.drain(rank.stderr)
        return rank.stderr.tail
