"""The consoles of one job's ranks on this node, and the calls that reach them."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from pyrun.orted.diagnose.consoles import gdb
from pyrun.orted.diagnose.consoles.console import Console, DebuggedJob
from pyrun.orted.diagnose.consoles.python import PdbConsole
from pyrun.orted.diagnose.stacks.processes import worker_of
from pyrun.orted.inside.descendants import children_by_parent, send_signal
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import consoles
from pyrun.protocol.errors import LimitError, NotFoundError, PyrunError, UsageError


class Consoles:
    def __init__(self, job: DebuggedJob, exchange: Exchange, excuse: Callable[[], None]) -> None:
        """`excuse` tells the head that the job's silence is no stall."""
        self._job, self._exchange, self._excuse = job, exchange, excuse
        self._all: list[Console] = []
        self._starting: set[int] = set()  # Ranks whose process is being looked for.
        if limit := job.launch.spec.stall_timeout:
            self._hold_off_stall(min(limit / 4, 1))

    def add_pdb(self, rank: int, pid: int, pty: int, news: int) -> None:
        job = self._job
        self._add(PdbConsole(job, job.ranks[rank], self._exchange, pid, pty, news))

    def add_gated(self, number: int) -> None:
        """A rank of --gdb has been spawned."""
        rank = self._job.ranks[number]
        console = gdb.GdbConsole(self._job, rank, self._exchange, rank.pid, gated=True)
        console.wait("gdb")
        self._add(console)

    def close(self, rank: int | None = None) -> None:
        """That rank has ended, or with None the job is to."""
        for console in self._all:
            if rank in (None, console.rank.rank):
                console.close("ended")

    def dismiss_gdbs(self, then: Callable[[], None]) -> bool:
        """Before the ranks are told to stop, for a gdb may swallow that signal as it leaves.

        Returns whether there are any, and if so calls `then` once they are gone.
        """
        tasks = []
        for each in self._all:
            if isinstance(each, gdb.GdbConsole) and each.task and not each.task.done():
                if not each.closed:
                    send_signal(each.pid, signal.SIGSTOP)  # Or it would run on meanwhile.
                each.close("ended")
                tasks.append(each.task)
        if tasks:
            gone = asyncio.gather(*tasks, return_exceptions=True)
            gone.add_done_callback(self._job.scope.guard(lambda _: then()))
        return bool(tasks)

    def attached(self, rank: int) -> Console | None:
        return next((each for each in self._all if each.rank.rank == rank and each.terminal), None)

    def attach(self, request: consoles.Attach, call: Incoming) -> None:
        own = [each for each in self._all if each.rank.rank == request.rank]
        rank, name = self._job.ranks[request.rank], f"Rank {request.rank} of job {request.job}"
        taken = self.attached(request.rank) or request.rank in self._starting
        if not taken and (console := next((each for each in own if each.reason), None)):
            console.attach(request, call)
        elif request.in_turn:
            call.reply(consoles.Closed("ended" if rank.exit or self._job.stopping else "resumed"))
        elif taken:
            raise UsageError(f"{name} has a terminal already.", "Leave the debugger there first.")
        elif rank.exit or self._job.stopping:
            raise NotFoundError(f"{name} has ended, or is being stopped.")
        elif not rank.pid:
            raise NotFoundError(f"{name} has not started yet.", "Try again.")
        else:
            self._starting.add(request.rank)
            self._job.scope.create_task(self._attach_gdb(request, call))

    async def _attach_gdb(self, request: consoles.Attach, call: Incoming) -> None:
        """This runs in the job's scope, where an exception would end the job."""
        rank = self._job.ranks[request.rank]
        try:
            worker = await in_thread(lambda: worker_of(rank.pid, children_by_parent()))
            if rank.exit:
                call.reply(consoles.Closed("ended"))
            elif call.open:
                console = gdb.GdbConsole(self._job, rank, self._exchange, worker.pid, gated=False)
                console.attach(request, call)
                self._add(console)
        except LimitError as error:
            call.refuse(error)
        except OSError as error:
            cause = f"Cannot start gdb on {self._exchange.address}: {error.strerror}."
            call.refuse(PyrunError(cause, "It needs a free pty there. The job runs on."))
        finally:
            self._starting.remove(request.rank)

    def _add(self, console: Console) -> None:
        self._all = [each for each in (*self._all, console) if not each.closed]
        if self._job.stopping or self._job.ended:
            console.close("ended")

    def _hold_off_stall(self, interval: float) -> None:
        if not self._job.ended:
            if any(each.reason or each.terminal for each in self._all):
                self._excuse()
            self._job.scope.call_later(interval, self._hold_off_stall, interval)


class _Job(Protocol):
    @property
    def ranks(self) -> Mapping[int, object]: ...

    def consoles(self) -> Consoles: ...


class _Node(Protocol):
    exchange: Exchange
    on_leave: list[Callable[[], Awaitable[object]]]

    @property
    def local_jobs(self) -> Mapping[int, _Job]: ...


def install(node: _Node) -> None:
    def serve(request: consoles.ForRank, call: Incoming) -> None:
        if not (job := node.local_jobs.get(request.job)) or request.rank not in job.ranks:
            call.reply(consoles.Closed("ended"))
        elif isinstance(request, consoles.Attach):
            job.consoles().attach(request, call)
        elif console := job.consoles().attached(request.rank):
            match request:
                case consoles.Typed(data=data):
                    console.type(data)
                case consoles.Resized(size=size):
                    console.resize(size)
                case consoles.Seen(size=count):
                    console.credit(count)

    for kind in consoles.Attach, consoles.Typed, consoles.Resized, consoles.Seen:
        node.exchange.handle(kind, serve)
    node.on_leave.append(lambda: asyncio.gather(*gdb.running, return_exceptions=True))
