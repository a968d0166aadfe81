"""One sweep in the head: it keeps a few cases in the queue, and owns each until it is recorded.

A case is recorded only if it ended by itself. One that was interrupted is left for --resume, and
one whose node was lost is run again.
"""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.head.job.machine import NO_WARNINGS
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.sweeps.files import SweepFiles
from pyrun.orted.node.signal_relay import HOLD
from pyrun.orted.running import background
from pyrun.orted.system.journal import Writer, cannot_write
from pyrun.protocol import client, consoles, sweeps, tree
from pyrun.protocol.calls import Refusal
from pyrun.protocol.cases import Case, count_cases, expand, fill_path, job_of
from pyrun.protocol.errors import REFUSED, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import cause_in_brief, counted, name_hosts, note_text, signal_name
from pyrun.protocol.record import Record
from pyrun.protocol.report import MAX_FAILURES, Failure, JobResult

Submit = Callable[[JobSpec, Callable[[Record], None], Callable[[], bool]], JobDriver]

_QUEUED = 16  # Cases that wait for slots. Enough for small ones to fill the gaps.
_UNRECORDED = 64  # Then no further case starts, until the disk has caught up.
_NODE_LOSSES = 3  # A case that loses its node so often has probably caused that.
_NAMED = 5  # Cases, for each cause.
_REPORT = 0.25  # Seconds between two reports of progress.
# Ranks may die of a scheduler's signal before we hear of it, so such an end waits for the news.
_FOR_NEWS = 1.5
_FROM_OUTSIDE = {128 + getattr(signal, f"SIG{n}") for n in ("TERM", "INT", "KILL", "USR1", "USR2")}
_STREAMS = {tree.STDOUT: "stdout", tree.STDERR: "stderr"}


class _Run:
    """A case, from its submission until it is recorded or left."""

    def __init__(self, case: Case, losses: int) -> None:
        self.case, self.losses = case, losses
        self.driver: JobDriver | None = None
        self.folder = self.hosts = ""
        self.nodes: list[str] = []
        self.launched = 0.0  # By the loop's clock.
        self.jobs: dict[int, int] = {}  # It and those that it spawns, numbered from 1.
        self.paths: set[str] = set()
        self.lost_output = False


class Sweeper:
    def __init__(
        self,
        number: int,
        sweep: sweeps.Sweep,
        submit: Submit,
        nodes: Nodes,
        tell: Callable[[Record], None],
        may_start: Callable[[], bool],
        patient: bool,
    ) -> None:
        """A `patient` sweep waits for nodes to join, where another gives up without any."""
        self.id, self._sweep, self._submit, self._nodes = number, sweep, submit, nodes
        self._tell, self._owner_reads, self._patient = tell, may_start, patient
        self._files = SweepFiles(sweep)
        self._writer = Writer(self._files.journal.sync, self._fail)
        self._loop = asyncio.get_running_loop()
        self._total = count_cases(sweep.tables)
        self._succeeded = self._failed = self._earlier = self._new_failures = 0
        self._queued: set[_Run] = set()
        self._running: set[_Run] = set()
        self._unrecorded = 0
        self._again: deque[_Run] = deque()
        self._causes: dict[str, sweeps.Cause] = {}
        self._said: set[str] = set()
        self._unattended = False  # A case has waited at a breakpoint in vain.
        self._changed = asyncio.Event()
        self._stopped = ""  # Why no further case starts.
        self._signal = 0  # The one that stopped it, if any.
        self._cut_short = 0  # A signal that only single cases or nodes got.
        self._error: PyrunError | None = None
        self._reporting: asyncio.TimerHandle | None = None
        self.task = background(self._run())

    @property
    def finished(self) -> bool:
        return self.task.done()

    # From its owner, as for a job.

    def interrupt(self, number: int, detail: str = "") -> None:
        self._stop(detail or f"It was ended by {signal_name(number)}.", number)
        for run in list(self._running):
            if run.driver:
                run.driver.interrupt(number, detail)

    def forward(self, number: int) -> None:
        self.warned(number)
        for run in list(self._running):
            if run.driver:
                run.driver.forward(number)

    def warned(self, number: int) -> None:
        """The running cases get this signal. Any but those of job control warns of an end."""
        if number not in NO_WARNINGS:
            self._stop(f"It was warned by {signal_name(number)}.", number)

    def orphan(self) -> None:
        self._tell, self._owner_reads = lambda _: None, lambda: True

    def _stop(self, why: str, number: int = 0) -> None:
        self._stopped, self._signal = self._stopped or why, self._signal or number
        self._changed.set()
        for run in list(self._queued):
            if run.driver:
                run.driver.interrupt(signal.SIGTERM)

    def _lack_nodes(self, why: str) -> None:
        if self._nodes.left:  # As by `#SBATCH --signal=TERM@120`, after which scripts expect 143.
            why += f" The daemons on {name_hosts(sorted(self._nodes.left))} got SIGTERM."
            self._cut_short = signal.SIGTERM
        self._stop(why)

    def _fail(self, error: Exception) -> None:
        if not self._error:
            self._error = cannot_write(error, self._sweep.journal)
            self._stop("Its results could not be kept.")

    # Its course.

    async def _run(self) -> None:
        began, warning = time.time(), background(self._heed_allocation())
        try:
            title = [word for app in self._sweep.spec.apps for word in app.argv]
            ended, notices = await self._writer.result(partial(self._files.open, title))
            for text in notices:
                self._tell(Notice(text))
            await self._start_all(ended)
        except Exception as error:
            self._fail(error)
        warning.cancel()
        await self._until(lambda: not (self._queued or self._running or self._unrecorded))
        try:
            await self._writer.result(self._files.close)
        except Exception as error:
            self._fail(error)
        self._writer.close()
        if self._reporting:
            self._reporting.cancel()
        progress = self._progress()
        left = progress.succeeded + progress.failed < self._total
        status = REFUSED if left and not self._failed else int(self._failed > 0)
        number, why = self._signal or self._cut_short, self._stopped
        status = REFUSED if self._error else 128 + number if left and number else status
        if self._cut_short and not why:
            why = f"Some cases exited with 0 after {signal_name(number)}, perhaps half way."
        self._tell(sweeps.Summary(0, progress, [*self._causes.values()], why * left))
        result = JobResult(self.id, status, started=began, ended=time.time())
        self._tell(client.Finished(0, result, Refusal.of(self._error) if self._error else None))

    async def _start_all(self, ended: dict[int, bool]) -> None:
        retry = self._sweep.retry_failed
        self._report()
        for number, (name, make) in enumerate(expand(self._sweep.tables)):
            succeeded = ended.pop(hash(name), None)
            if succeeded or (succeeded is False and not retry):
                self._count(name, "" if succeeded else "failed in an earlier run")
                self._earlier += 1
            elif not self._stopped:
                await self._start(_Run(make(), 0))
            elif not ended:
                break
            if not number % 4096:
                self._report()
                await asyncio.sleep(0)
        if ended:
            others = f"The journal also has {counted(len(ended), 'case')} with other values"
            self._tell(Notice(f"{others} than this sweep's. Such cases stay in the results."))
        while not self._stopped and (self._again or self._queued or self._running):
            await self._until(lambda: bool(self._again) or not (self._queued or self._running))
            if self._again:
                await self._start(self._again.popleft())

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _may_start(self) -> bool:
        return not self._stopped and self._owner_reads()

    async def _start(self, run: _Run) -> None:
        while self._again and not run.losses:
            await self._start(self._again.popleft())
        await self._until(
            lambda: (
                bool(self._stopped)
                or (len(self._queued) < _QUEUED and self._unrecorded < _UNRECORDED)
            )
        )
        while self._nodes.opened and not self._nodes.any_ready and not self._stopped:
            if self._patient:
                await asyncio.sleep(_REPORT)
            else:
                self._lack_nodes("No node is left.")
        if self._stopped:
            return
        case, sweep = run.case, self._sweep
        self._queued.add(run)
        try:
            run.folder = f"{self._files.folder}/{case.name}"
            if sweep.output_dir:
                run.folder = fill_path(sweep.output_dir, case, "--output-dir")
            spec = job_of(sweep, case, {"PYRUN_RESULT": f"{self._files.results}/{case.name}.json"})
        except PyrunError as error:
            failure = Failure("refused", REFUSED, time.time(), detail=error.message)
            self._ended(run, JobResult(0, REFUSED, failures=[failure.replace(remedy=error.remedy)]))
            return
        if spec.warning and not spec.timeout:  # The allocation's end is the whole sweep's concern.
            spec = spec.replace(warning=None)
        run.driver = self._submit(spec, partial(self._hear, run), self._may_start)

    async def _heed_allocation(self) -> None:
        """--warn-signal: no case is to start that would get it before it has its handler."""
        spec = self._sweep.spec
        if spec.warning and (job := os.environ.get("SLURM_JOB_ID") or spec.env.get("SLURM_JOB_ID")):
            from pyrun.orted.head.slurm import job_state

            if (state := await asyncio.to_thread(job_state, job)) and state.end_time:
                await asyncio.sleep(state.end_time - spec.warning[1] - time.time())
                (self.warned if spec.timeout else self.forward)(spec.warning[0])

    # Its cases.

    def _hear(self, run: _Run, message: Record) -> None:
        match message:
            case client.Printed(_, job, rank, stream, _, data):
                number = run.jobs[job]
                folder = f"{run.folder}/job.{number}" if number > 1 else run.folder
                self._write(run, f"{folder}/rank.{rank}.{_STREAMS[stream]}", data, job)
            case client.Launched(_, job, parent, job_map):
                run.jobs.setdefault(job, len(run.jobs) + 1)
                if parent is None:
                    run.hosts, run.nodes = job_map.names, job_map.hosts
                    run.launched = self._loop.time()
                    self._queued.discard(run)
                    self._running.add(run)
                    self._changed.set()
                    self._report()
            case client.Restarting():
                self._writer.do(partial(self._files.end_output, set(run.paths)), self._check)
            case Notice(text):
                self._say_once(f"The case {run.case.name}: {text}")
            case consoles.Paused(reason="breakpoint") if self._unattended and run.driver:
                # A forgotten breakpoint would cost each case its whole --attach-timeout.
                detail = "It came to a breakpoint, and nobody had attached to an earlier case."
                run.driver.interrupt(signal.SIGTERM, detail)
            case client.Finished(_, result):
                causes = (each.detail for each in result.failures)
                self._unattended |= any(each.startswith(consoles.NOBODY_CAME) for each in causes)
                for note in result.notes:
                    self._say_once(note_text(note))
                if result.status in _FROM_OUTSIDE and not self._stopped:
                    self._loop.call_later(_FOR_NEWS, self._ended, run, result)
                elif not result.status and "SLURM_JOB_ID" in os.environ:
                    self._loop.call_later(HOLD, self._ended_unless_signalled, run, result)
                else:
                    self._ended(run, result)

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < _NAMED:
            self._said.add(text)
            self._tell(Notice(text))

    def _write(self, run: _Run, path: str, data: bytes, job: int) -> None:
        def write() -> None:
            try:
                self._files.write(path, data)
            except OSError:
                run.lost_output = True
                raise

        def written(outcome: Exception | None) -> None:
            self._check(outcome)
            if run.driver:
                run.driver.written(job, len(data) + tree.OUTPUT_COST)
                if outcome:
                    run.driver.interrupt(signal.SIGTERM)

        run.paths.add(path)
        self._writer.do(write, written)

    def _check(self, outcome: Exception | None) -> None:
        if outcome:
            self._fail(outcome)

    def _ended_unless_signalled(self, run: _Run, result: JobResult) -> None:
        """Slurm may signal the ranks before their daemon, and a handler exits with 0 at once."""
        if left := [name for name in run.nodes if self._nodes.left.get(name, 0) > run.launched]:
            loss = Failure("node", 128 + signal.SIGTERM, result.ended, result.job, [], left)
            result = result.replace(status=loss.status, failures=[loss])
        self._ended(run, result)

    def _ended(self, run: _Run, result: JobResult) -> None:
        self._queued.discard(run)
        self._running.discard(run)
        self._changed.set()
        kinds = {failure.kind for failure in result.failures}
        short_of_nodes = "refused" in kinds and (self._nodes.lost or not self._nodes.any_ready)
        if self._signal or ("interrupt" in kinds and self._stopped):
            pass  # Status 0 after a warning may mean that it has saved its state, half way.
        elif not kinds and run.driver and (warnings := run.driver.forwarded - NO_WARNINGS):
            self._cut_short = min(warnings)  # The same, but the other cases go on.
        elif any(each.kind == "interrupt" and "Slurm" in each.detail for each in result.failures):
            self.interrupt(signal.SIGTERM, "Slurm has ended it.")
        elif "node" in kinds and run.losses < _NODE_LOSSES:
            self._say_once(f"{cause_in_brief(result)}. Such cases run again.")
            self._again.append(_Run(run.case, run.losses + 1))
        elif short_of_nodes and not self._nodes.any_ready:
            self._again.append(_Run(run.case, run.losses or 1))
        elif short_of_nodes:
            self._lack_nodes("A case does not fit the nodes that are left.")
        else:
            self._unrecorded += 1
            self._writer.do(
                partial(self._record, run, result), partial(self._recorded, run, result)
            )
            self._new_failures += bool(kinds)
            if 0 < (limit := self._sweep.max_failures) <= self._new_failures:
                self._stop(f"It reached --max-failures {limit}.")
            return
        self._writer.do(partial(self._files.end_output, run.paths), self._check)

    def _record(self, run: _Run, result: JobResult) -> bytes:
        """In the writer's thread."""
        if run.lost_output:
            self._files.end_output(run.paths)
            return b""
        peaks = (done.peak_memory for node in result.exits for done in node.exits())
        entry = {
            "case": run.case.name,
            "status": result.status,
            "values": run.case.values,
            "seconds": round(result.ended - result.started, 3) if run.hosts else 0,
            "peak_memory": max(peaks, default=0),
            "hosts": run.hosts,
            "restarts": result.restarts,
        }
        cause = {"cause": cause_in_brief(result)} if result.failures else {}
        return self._files.record(entry | cause, run.paths)

    def _recorded(self, run: _Run, result: JobResult, line: bytes | Exception) -> None:
        self._unrecorded -= 1
        self._changed.set()
        if isinstance(line, Exception):
            self._fail(line)
        elif line:
            name = run.case.name
            if self._count(name, cause_in_brief(result) if result.failures else ""):
                self._tell(sweeps.CaseFailed(0, name, result, run.folder * bool(run.paths)))
            if b',"bad_result":"PYRUN_RESULT ' in line:
                self._say_once(
                    "Some cases wrote a PYRUN_RESULT that cannot be used: see the results."
                )
            if self._sweep.want_lines:
                self._tell(sweeps.Recorded(0, line.decode(), run.folder))
            self._report()

    def _count(self, name: str, cause: str) -> bool:
        """Returns whether the case is the first to fail in its way."""
        if not cause:
            self._succeeded += 1
            return False
        self._failed += 1
        # Cases put their own values into otherwise equal messages.
        key = " ".join(word for word in cause.split() if not any(map(str.isdigit, word)))
        key += cause.partition(":")[0]
        if key not in self._causes and len(self._causes) >= MAX_FAILURES:
            key = cause = "failed in other ways"
        known = self._causes.get(key) or sweeps.Cause(cause, 0, [])
        self._causes[key] = sweeps.Cause(known.text, known.count + 1, [*known.cases, name][:_NAMED])
        return not known.count

    def _progress(self) -> sweeps.Progress:
        counts = self._succeeded, self._failed, len(self._running), self._earlier
        return sweeps.Progress(0, self._total, *counts)

    def _report(self) -> None:
        def tell() -> None:
            self._reporting = None
            self._tell(self._progress())

        self._reporting = self._reporting or self._loop.call_later(_REPORT, tell)
