"""The head's part in debugging: it routes consoles, and knows when nobody comes to a rank."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from pyrun.orted.head.events import EventStream, ForOwner, JobInfo, job_with_ranks
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import consoles
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import ranks_on

_TO_COME = 1.5  # Seconds for the job's own terminal, before we say how to bring another.
_DOING = {
    "breakpoint": "at a breakpoint",
    "step": "at a breakpoint",
    "exception": "after an uncaught exception",
    "gdb": "for gdb",
}


class _Waiters:
    """Who waits and who has a terminal, among the ranks of one submitted job and its children."""

    def __init__(
        self, job: JobInfo, universe: str, events: EventStream, on_empty: Callable[[], object]
    ) -> None:
        self._calls: dict[Incoming, tuple[consoles.Waits | consoles.Attended, str]] = {}
        self._job, self._universe, self._events = job, universe, events
        self._on_empty = on_empty
        self._timers: list[asyncio.TimerHandle] = []

    def add(self, call: Incoming, news: consoles.Waits | consoles.Attended, host: str) -> None:
        self._calls[call] = news, host
        call.on_cancel = partial(self._remove, call)
        self._review()

    def _remove(self, call: Incoming) -> None:
        del self._calls[call]
        self._review()

    def _review(self) -> None:
        if not self._calls:
            self._on_empty()
        attended = any(isinstance(each, consoles.Attended) for each, _ in self._calls.values())
        if attended or not self._calls:
            while self._timers:
                self._timers.pop().cancel()
        elif not self._timers:
            later, limit = asyncio.get_running_loop().call_later, self._job.spec.attach_timeout
            self._timers = [later(min(_TO_COME, limit / 2 or _TO_COME), self._invite)]
            self._timers += [later(limit, self._give_up)] if limit else []

    def _invite(self) -> None:
        """Not on a rank's stderr, which a sweep files away and a Python caller may capture."""
        first, _ = next(iter(self._calls.values()))
        where, limit = f"on {os.uname().nodename}", self._job.spec.attach_timeout
        command = f"pyorted attach -u {self._universe} {first.job} {first.rank}"
        if (batch := os.environ.get("SLURM_JOB_ID")) and "SLURMD_NODENAME" in os.environ:
            where = "on a login node"
            if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # One task's id names the array too.
                batch = f"{os.environ.get('SLURM_ARRAY_JOB_ID', batch)}_{task}"
            command = f"pyorted attach --slurm-job {batch} {first.job} {first.rank}"
        within = f" within {limit:g} s, or the job fails" * bool(limit)
        text = f"Waiting {self._whom()}. Attach from a terminal {where}{within}:\n    {command}"
        self._events.emit(ForOwner(self._job.id, Notice(text)))

    def _give_up(self) -> None:
        limit = self._job.spec.attach_timeout
        text = f"{consoles.NOBODY_CAME} in {limit:g} s. Waiting {self._whom()}."
        remedy = "Use `pyorted attach` sooner, or allow more time with --attach-timeout."
        if all(getattr(each, "reason", "") == "breakpoint" for each, _ in self._calls.values()):
            remedy += " PYTHONBREAKPOINT=0 skips each breakpoint()."
        calls, self._calls = self._calls, {}
        for call in calls:
            call.reply(consoles.Unattended(text, remedy))
        self._review()

    def _whom(self) -> str:
        first, _ = next(iter(self._calls.values()))
        assert isinstance(first, consoles.Waits)
        alike = {
            each.rank: host
            for each, host in self._calls.values()
            if each.replace(rank=first.rank) == first
        }
        return f"{_DOING[first.reason]}: {ranks_on(alike, alike.values(), first.job, self._job.id)}"


class _Router:
    def __init__(self, exchange: Exchange, events: EventStream, universe: str) -> None:
        self._exchange, self._events, self._universe = exchange, events, universe
        self._waiters: dict[int, _Waiters] = {}  # By submitted job.

    def pass_on(self, request: consoles.ForRank, call: Incoming) -> None:
        try:
            _, host = self._find(request)
        except NotFoundError:
            if not (isinstance(request, consoles.Attach) and request.in_turn):
                raise
            call.reply(consoles.Closed("ended"))
            return
        call.on_cancel = self._exchange.start(host, request, call.pass_on if call.id else None)

    def note(self, news: consoles.Waits | consoles.Attended, call: Incoming) -> None:
        job, host = self._find(news)
        if job.root not in self._waiters:
            # None may outlast its calls: on standby, the next run's job has the same number.
            root, forget = self._events.jobs[job.root], partial(self._waiters.pop, job.root)
            self._waiters[job.root] = _Waiters(root, self._universe, self._events, forget)
        self._waiters[job.root].add(call, news, host)
        if isinstance(news, consoles.Waits):
            paused = consoles.Paused(job.root, job.id, news.rank, host, news.reason)
            self._events.emit(ForOwner(job.root, paused))

    def _find(self, request: consoles.ForRank) -> tuple[JobInfo, str]:
        job = job_with_ranks(self._events.jobs, request.job, self._universe)
        assert job.map
        if not 0 <= request.rank < job.map.size:
            raise UsageError(
                f"Job {job.id} has no rank {request.rank}.", f"Its last is {job.map.size - 1}."
            )
        return job, job.map.host_of(request.rank)


def install(exchange: Exchange, events: EventStream, universe: str) -> None:
    router = _Router(exchange, events, universe)
    for kind in consoles.Attach, consoles.Typed, consoles.Resized, consoles.Seen:
        exchange.handle(kind, router.pass_on)
    exchange.handle(consoles.Waits, router.note)
    exchange.handle(consoles.Attended, router.note)
