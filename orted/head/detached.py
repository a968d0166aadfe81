"""Detached jobs and sweeps. The head is their owner: it keeps their output, and their history.

With a journal, a job's submission, each of its launches and its end are lines there. Nothing is
written of a job that the head's own end interrupts, so the next head finds it queued or running.
"""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Protocol

from pyrun.orted.head.events import EventStream
from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.running import log
from pyrun.orted.system.journal import Journal, Writer, cannot_write
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import client, detached, journal, stored, sweeps, tree
from pyrun.protocol.detached import DetachedJob
from pyrun.protocol.errors import (
    REFUSED,
    DisconnectedError,
    NotFoundError,
    ProtocolError,
    PyrunError,
    UsageError,
)
from pyrun.protocol.folder import write_all
from pyrun.protocol.hostlist import natural
from pyrun.protocol.job import JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import cause_in_brief, headline, note_text, sweep_summary
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult

_PIECE = 1 << 20
_STREAMS = {tree.STDOUT: "stdout", tree.STDERR: "stderr"}
_LOST = "Its head ended while it ran."

Work = JobSpec | sweeps.Sweep


class Starter(Protocol):
    def __call__(
        self, number: int, work: Work, owner: Callable[[Record], None], attempts: int, /
    ) -> JobDriver | None:
        """Submit under this number, after so many attempts. A sweep has no driver."""


class DetachedJobs:
    def __init__(
        self,
        create: client.Create,
        events: EventStream,
        nodes: Nodes,
        exchange: Exchange,
        start: Starter,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._universe, self._events, self._nodes = create.name, events, nodes
        self._start, self._is_stopping = start, is_stopping
        self._journal = Journal(create.journal) if create.journal else None
        self._folder = journal.folder_of(create.journal) if create.journal else _own_folder(create)
        self._writer = Writer(self._journal.sync if self._journal else lambda: None, self._complain)
        self._jobs: dict[int, DetachedJob] = {}
        self._work: dict[int, Work] = {}  # Until it has ended.
        self._drivers: dict[int, JobDriver | None] = {}
        self._restored: set[int] = set()
        self._waiting_for_nodes: list[int] = []
        self._lost_output: dict[int, PyrunError] = {}
        self._waiters: dict[int, list[Incoming]] = {}
        exchange.handle(detached.Detach, self._detach)
        exchange.handle(detached.AwaitJob, self._await)
        exchange.handle(detached.GetHistory, self._history)
        exchange.handle(detached.ReadLog, self._read_log)
        nodes.watchers.append(self._nodes_changed)

    # The journal.

    async def restore(self) -> None:
        """Before any other job has been given a number."""
        assert self._journal
        try:
            last = await self._writer.result(partial(self._open, self._journal))
        except OSError as error:
            raise cannot_write(error, self._journal.path) from None
        self._events.job_numbers = itertools.count(last + 1)
        for number, work in list(self._work.items()):
            job = self._jobs[number]
            if isinstance(work, sweeps.Sweep):
                self._work[number] = work.replace(resume=work.resume or job.attempts > 0)
            elif job.attempts > work.max_restarts:
                self._end(number, REFUSED, _LOST, lost=True)
                continue
            self._jobs[number] = job.replace(state="queued")
            self._restored.add(number)
            self._submit(number)

    def _open(self, file: Journal) -> int:
        """In the writer's thread. Returns the highest number that a job has had."""
        file.lease(patient=True)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        found = file.read("universe", partial(self._replay, file.path))
        file.open(None if found else journal.header("universe", name=self._universe))
        # A journal that was deleted has left its output, to which no new job must add its own.
        logged = (natural(name.partition(".")[0]) or 0 for name in os.listdir(self._folder))
        return max([0, *self._jobs, *logged])

    def _replay(self, path: str, file: IO[bytes]) -> None:
        """A line that lacks its facts is passed over, like one that is not whole."""
        requests = {}
        for entry in journal.entries(file):
            match entry:
                case {
                    "event": "submitted",
                    "job": int(job),
                    "time": float(when) | int(when),
                    "title": str(title),
                    "request": request,
                }:
                    self._jobs[job], requests[job] = DetachedJob(job, title, when), request
                case {"event": "launched", "job": int(job), "attempts": int(n)} if job in requests:
                    self._jobs[job] = self._jobs[job].replace(state="running", attempts=n)
                case {
                    "event": "ended" | "lost" as state,
                    "job": int(job),
                    "time": float(when) | int(when),
                    "status": int(status),
                    "cause": str(cause),
                } if job in requests:
                    self._jobs[job] = self._jobs[job].replace(
                        state=state, ended=when, status=status, cause=cause
                    )
                    del requests[job]
        for job, request in requests.items():
            self._work[job] = _stored_work(request, f"Job {job} in {path}")

    def _append(self, event: str, job: int, sync: bool = False, **facts: object) -> None:
        """In the writer's thread."""
        if self._journal:
            self._journal.append({"event": event, "job": job, "time": time.time(), **facts})
            if sync:
                self._journal.sync()

    def _complain(self, outcome: Exception | None) -> None:
        if outcome:
            log(str(cannot_write(outcome, self._journal.path if self._journal else self._folder)))

    async def close(self) -> None:
        try:
            await self._writer.result(self._journal.close if self._journal else lambda: None)
        except (OSError, PyrunError) as error:
            self._complain(error)
        self._writer.close()

    # A job's life.

    async def _detach(self, request: detached.Detach, _call: Incoming) -> DetachedJob:
        if self._is_stopping():
            raise DisconnectedError(f"The universe {self._universe} is stopping.")
        # Once it may be in the journal it must run, even if its caller has gone.
        return await asyncio.shield(asyncio.ensure_future(self._accept(request.work)))

    async def _accept(self, work: Work) -> DetachedJob:
        title = f"(sweep) {work.spec.title}" if isinstance(work, sweeps.Sweep) else work.title
        number = next(self._events.job_numbers)

        def store() -> None:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            request = stored.to_json(work) if self._journal else None
            self._append("submitted", number, sync=True, title=title, request=request)

        try:
            await self._writer.result(store)
        except OSError as error:
            raise cannot_write(
                error, self._journal.path if self._journal else self._folder
            ) from None
        self._jobs[number], self._work[number] = DetachedJob(number, title, time.time()), work
        self._submit(number)
        if number not in self._work:  # It was refused, and its caller is to hear why.
            await self._writer.result(lambda: None)
        return self._jobs[number]

    def _submit(self, number: int) -> None:
        owner, attempts = partial(self._hear, number), self._jobs[number].attempts
        driver = self._start(number, self._work[number], owner, attempts)
        if number in self._work:
            self._drivers[number] = driver

    def _nodes_changed(self) -> None:
        waiting, self._waiting_for_nodes = self._waiting_for_nodes, []
        for number in waiting:
            self._submit(number)

    def cancel(self, number: int, signal_number: int, detail: str) -> bool:
        """End a job that is in no queue, since it waits for nodes to come back."""
        if found := number in self._waiting_for_nodes:
            self._waiting_for_nodes.remove(number)
            self._end(number, 128 + signal_number, detail)
        return found

    def _hear(self, number: int, message: Record) -> None:
        match message:
            case client.Printed(_, job, _, stream, _, data):
                self._write(number, stream, data, job)
            case client.Launched(parent=None):
                self._launched(number, message.attempt + 1)
            case sweeps.Progress() if self._jobs[number].state == "queued":
                self._launched(number, 1)
            case Notice(text):
                self._say(number, text)
            case client.Restarting(_, result):
                self._say(number, f"{_report(result)} It starts again.")
            case sweeps.CaseFailed(_, case, result):
                self._say(number, f"The case {case} failed. {_report(result)}")
            case sweeps.Summary() if isinstance(work := self._work[number], sweeps.Sweep):
                if message.progress.succeeded or message.progress.failed:
                    self._say(number, sweep_summary(message, work.journal))
                left = message.stopped or "Some cases failed."
                self._jobs[number] = self._jobs[number].replace(cause=left)
            case client.Finished():
                self._finished(number, message)

    def _launched(self, number: int, attempts: int) -> None:
        self._restored.discard(number)
        changes = {"state": "running", "attempts": attempts, "cause": ""}
        self._jobs[number] = self._jobs[number].replace(**changes)
        self._writer.do(
            partial(self._append, "launched", number, attempts=attempts), self._complain
        )

    def _finished(self, number: int, finished: client.Finished) -> None:
        result, refusal = finished.result, finished.refusal
        self._drivers.pop(number, None)
        if self._is_stopping() and self._journal and result.status:
            return
        if number in self._restored and refusal and refusal.kind == "MappingError":
            self._waiting_for_nodes.append(number)  # They may not all have joined this head yet.
            why = f"It waits for more nodes. {refusal.error().message}"
            if why != self._jobs[number].cause:
                self._say(number, why)
            self._jobs[number] = self._jobs[number].replace(cause=why)
            return
        for note in result.notes:
            self._say(number, note_text(note))
        cause = str(refusal.error()) if refusal else _report(result) if result.failures else ""
        if cause:
            self._say(number, cause)
        self._end(number, result.status, cause or self._jobs[number].cause * bool(result.status))

    def _end(self, number: int, status: int, cause: str, lost: bool = False) -> None:
        del self._work[number]
        self._restored.discard(number)

        def store() -> tuple[int, str]:
            error = self._lost_output.pop(number, None)
            facts = (REFUSED, str(error)) if error else (status, cause)
            try:
                self._append("lost" if lost else "ended", number, status=facts[0], cause=facts[1])
            except OSError as failure:
                self._complain(failure)
            return facts

        def stored_it(facts: tuple[int, str] | Exception) -> None:
            final, why = (status, cause) if isinstance(facts, Exception) else facts
            changes = {"status": final, "cause": why, "ended": time.time()}
            self._jobs[number] = self._jobs[number].replace(
                state="lost" if lost else "ended", **changes
            )
            for call in self._waiters.pop(number, ()):
                call.reply(self._jobs[number])

        self._writer.do(store, stored_it)

    # Output.

    def _path(self, number: int, stream: int) -> str:
        return f"{self._folder}/{number}.{_STREAMS[stream]}"

    def _say(self, number: int, text: str) -> None:
        self._write(number, tree.STDERR, f"pyrun: {text}\n".encode(errors="backslashreplace"), 0)

    def _write(self, number: int, stream: int, data: bytes, job: int) -> None:
        def write() -> None:
            path = self._path(number, stream)
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                try:
                    write_all(descriptor, data)
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise self._lost_output.setdefault(number, cannot_write(error, path)) from None

        def written(outcome: Exception | None) -> None:
            if job and (driver := self._drivers.get(number)):
                driver.written(job, len(data) + tree.OUTPUT_COST)
                if outcome:
                    driver.interrupt(signal.SIGTERM)

        self._writer.do(write, written)

    # For the tools.

    def _find(self, number: int) -> DetachedJob:
        if number not in self._jobs:
            raise NotFoundError(
                f"There is no detached job {number} in the universe {self._universe}.",
                "`pyorted ps --history` lists them.",
            )
        return self._jobs[number]

    def _await(self, request: detached.AwaitJob, call: Incoming) -> None:
        if (job := self._find(request.job)).status is None:
            self._waiters.setdefault(job.job, []).append(call)
        else:
            call.reply(job)

    def _history(self, _request: detached.GetHistory, call: Incoming) -> None:
        call.reply(detached.History([self._jobs[number] for number in sorted(self._jobs)]))

    async def _read_log(self, request: detached.ReadLog, _call: Incoming) -> detached.LogPiece:
        complete = self._find(request.job).status is not None

        def read() -> bytes:
            path = self._path(request.job, tree.STDOUT if request.stream == 1 else tree.STDERR)
            try:
                with open(path, "rb") as file:
                    file.seek(max(request.position, 0))
                    return file.read(_PIECE)
            except FileNotFoundError:
                return b""
            except OSError as error:
                raise PyrunError(f"Cannot read {path}: {error.strerror}.") from None

        return detached.LogPiece(await in_thread(read), complete)


def _stored_work(request: object, whose: str) -> Work:
    try:
        if isinstance(work := stored.from_json(request), JobSpec | sweeps.Sweep):
            return work
        problem = "Its request is neither a job nor a sweep."
    except ProtocolError as error:
        problem = error.message
    raise UsageError(
        f"{whose} cannot be restored. {problem}",
        "Use the release that wrote it, remove that job's lines, or give another --journal.",
    )


def _own_folder(create: client.Create) -> str:
    """Without a journal, each head numbers its jobs from 1 again."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    started = time.strftime("%Y%m%d-%H%M%S")
    return f"{state}/pyrun/{create.name}@{os.uname().nodename}.out/{started}-{os.getpid()}"


def _report(result: JobResult) -> str:
    failure = result.failures[0]
    title, brief = headline(failure, result.job), cause_in_brief(result)
    words = brief.partition(": ")[2] if failure.ranks else failure.detail
    text = f"{title}: {words}" if title and words else title or brief
    return f"{text.rstrip('.')}. {failure.remedy}".rstrip()
