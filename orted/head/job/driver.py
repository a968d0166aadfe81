"""One submitted job, from its slots to its result: feeds its machine, and does what that says.

All of it runs in the job's scope, which each public method enters. An exception there ends this
job alone: see `_abandon`.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pyrun.orted.head.events import EventStream, ForOwner, JobChanged, JobInfo, JobRemoved
from pyrun.orted.head.job import machine
from pyrun.orted.head.job.machine import JobMachine, Phase
from pyrun.orted.head.job.master import Master
from pyrun.orted.head.job.queueing import Queueing
from pyrun.orted.head.job.runtime import Runtime
from pyrun.orted.head.job.scope import JobScope
from pyrun.orted.head.job.streams import Streams
from pyrun.orted.inside.signals import ENDING
from pyrun.protocol import client, tree
from pyrun.protocol.calls import Refusal, Reply
from pyrun.protocol.errors import REFUSED, DisconnectedError, PyrunError
from pyrun.protocol.job import STDIN_NONE, JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import Leaving, NodesLost
from pyrun.protocol.notices import Note, Notice, merge_notes
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult, NodeExits, Reason
from pyrun.protocol.services import Port, ReleasePort

if TYPE_CHECKING:
    from pyrun.orted.head.job.ending import Ending
    from pyrun.orted.head.job.roster import Crew
    from pyrun.orted.head.job.time_limits import TimeLimits
    from pyrun.orted.head.job.transfers import Transfers

_SETTLE = 0.5  # Seconds.


class Spawning(NamedTuple):
    """What goes with a spawned job until its ranks have started."""

    preput: dict[str, str]
    answer: Callable[[JobInfo | PyrunError], None]


class JobDriver:
    def __init__(
        self,
        runtime: Runtime,
        job: int,
        spec: JobSpec,
        may_start: Callable[[], bool],
        crew: "Crew | None" = None,
    ) -> None:
        """With a `crew`, the job waits for its nodes."""
        self.id = job
        self._runtime = runtime
        self._spec = spec
        self._scope = JobScope(self._abandon)
        self._machine = JobMachine(job, spec.keep_going, spec.max_restarts, spec.elastic)
        self._queueing = Queueing(
            runtime, job, spec, self._machine, self._scope, self._handle, may_start, crew
        )
        self._backlog: deque[machine.Event] | None = None
        self._streams = Streams(job, partial(_tell, runtime.events, job), runtime.send)
        self._family = [job]
        self._spawning: dict[int, Spawning] = {}
        self._reservations: dict[int, tuple[str, Callable[[], None]]] = {}  # Host, and cancel.
        self._exits: list[NodeExits] = []
        self._notes: list[Note] = []
        self._reasons: list[Reason] = []
        self._limits: TimeLimits | None = None
        self._end: Ending | None = None
        self._transfers: Transfers | None = None
        self._orphaned: asyncio.Queue[tree.JobMessage] | None = None
        runtime.events.emit(JobChanged(JobInfo(job, job, None, spec, time.time())))

    @property
    def running(self) -> bool:
        return self._machine.phase is Phase.RUNNING

    @property
    def finished(self) -> bool:
        return self._machine.phase is Phase.DONE

    @property
    def forwarded(self) -> set[int]:
        """The signals that its ranks were sent, other than to end them."""
        return self._machine.forwarded

    @property
    def has_launched(self) -> bool:
        return self._machine.number > 0 or self._machine.phase is not Phase.QUEUED

    def resume(self, attempts: int) -> None:
        """Before `start`: it has had so many under an earlier head, each of which counts."""
        self._handle(machine.Resumed(attempts, attempts))

    def start(self, refusal: PyrunError | None = None) -> None:
        if refusal:
            self.refuse(refusal)
        else:
            self._queueing.begin()

    def refuse(self, error: PyrunError) -> None:
        self._queueing.refuse(error)

    # From the nodes.

    def receive(self, message: tree.JobMessage) -> None:
        if self._orphaned and isinstance(message, tree.Output | tree.Kept | tree.OutputEnded):
            self._orphaned.put_nowait(message)
        else:
            self._accept(message)

    def _accept(self, message: tree.JobMessage) -> None:
        launched = message.job in self._machine.attempt.maps
        if launched and message.attempt == self._machine.number:
            self._scope.run(self._receive, message)

    def lose(self, news: NodesLost | Leaving) -> None:
        if self._transfers and isinstance(news, NodesLost):
            self._scope.run(self._transfers.lose, news.names)
        self._scope.run(self._handle, news)

    def spawn(self, child: JobInfo, job_map: JobMap, spawning: Spawning) -> None:
        """Launch a job that one of its ranks has asked for, in the slots that it was given."""
        self._family.append(child.id)
        self._spawning[child.id] = spawning
        self._runtime.events.emit(JobChanged(child.replace(attempt=self._machine.number)))
        self._scope.run(self._handle, machine.Placed(child.id, job_map))

    # From its owner, and from tools.

    def written(self, job: int, size: int) -> None:
        self._scope.run(self._streams.written, job, size)

    def input(self, data: bytes) -> None:
        self._scope.run(self._streams.input, data)

    def transfer(self, message: Record) -> None:
        if self._transfers:
            self._scope.run(self._transfers.receive, message)

    def orphan(self) -> None:
        self._scope.run(self._streams.orphan)
        if self._transfers:
            self._scope.run(self._transfers.orphan)
        if self._spec.batch_log:
            self._scope.run(self._keep_output)

    def _keep_output(self) -> None:
        from pyrun.orted.head.job.orphaned_output import keep_output

        self._orphaned = asyncio.Queue()
        self._scope.start("log", keep_output(self._spec.batch_log, self._orphaned, self._accept))

    def forward(self, number: int) -> None:
        if number in ENDING and self._runtime.events.jobs[self.id].state == "queued":
            self.interrupt(number)  # No rank is there to get it, and it must not be lost.
        else:
            self._scope.run(self._forward, number)

    def note_signal(self, number: int) -> None:
        """The ranks have got a signal by another way: from their own copy, or from Slurm."""
        self._scope.run(self._note_signal, number)

    def interrupt(self, number: int, detail: str = "") -> None:
        failure = Failure("interrupt", 128 + number, time.time(), self.id, signal=number)
        if self._transfers:
            self._scope.run(self._transfers.interrupt, number)
        self._scope.run(self._handle, machine.Fault(failure.replace(detail=detail), number))

    # Launching.

    def _start_job(self, job: int, job_map: JobMap) -> None:
        """Launch once rank 0 has a port for PyTorch."""
        spec = self._runtime.events.jobs[job].spec
        if job == self.id:
            self._queueing.show_map(job_map)
            self._step(f"Mapped a job of size {job_map.size} onto {job_map.names}")
        master = Master(spec, job_map, spawned=job != self.id)
        if not (request := master.request(job)):
            self._launch(job, job_map, master, Port())
            return

        def reserved(reply: Reply) -> None:
            ports = reply.value if isinstance(reply.value, Port) else Port()
            self._launch(job, job_map, master, ports)

        host, arrive = job_map.hosts[0], partial(self._scope.run, reserved)
        self._reservations[job] = host, self._runtime.exchange.start(host, request, arrive)

    def _launch(self, job: int, job_map: JobMap, master: Master, ports: Port) -> None:
        runtime, attempt = self._runtime, self._machine.number
        if job != self.id and not self.running:
            return  # Its family is coming to an end, and will take it along.
        name = runtime.new_launch_name()
        counts, now = (attempt, self._machine.restarts), time.time()
        info = self._change(
            job, state="starting", attempt=attempt, map=job_map, name=name, launched=now
        )
        self._streams.begin(self.id, attempt)
        spec, size = info.spec, max(runtime.scheduler.queue.capacity, job_map.size)
        address, port, notices = master.settle(ports, runtime.nodes.address_of_first(job_map))
        for text in notices:
            self._tell(Notice(text))
        preput = self._spawning[job].preput if job in self._spawning else {}
        self._tell(client.Launched(self.id, job, info.parent, job_map, *counts))
        if spec.shipping:
            self._transfers = self._transfers or self._new_transfers()
            self._transfers.launched(job, name, job_map)
        launch = tree.Launch(
            *(job, attempt, name, spec, job_map, size, info.parent, preput),
            master_addr=address,
            master_port=port,
            jax_port=ports.jax,
            restarts=self._machine.restarts,
            node_slots=runtime.nodes.shared_slots(job_map),
        )
        runtime.send(launch)
        self._reservations.pop(job, None)  # The node lets go of the port with the job.
        self._handle(machine.JobLaunched(job))
        self._queueing.launched()
        if job == self.id and (spec.timeout or spec.stall_timeout or spec.warning):
            self._limits = self._limits or self._new_limits()
            self._limits.begin_attempt()

    def _new_transfers(self) -> "Transfers":
        from pyrun.orted.head.job.transfers import Transfers

        ways = self._runtime.exchange, self._tell, self._runtime.send
        return Transfers(self.id, self._spec, self._scope, *ways)

    def _new_limits(self) -> "TimeLimits":
        from pyrun.orted.head.job.time_limits import TimeLimits

        return TimeLimits(
            *(self.id, self._spec, self._machine, self._scope, self._streams),
            elapsed=self._queueing.elapsed,
            handle=self._handle,
            tell=self._tell,
            forward=self._forward,
            take_stacks=self._take_stacks,
        )

    async def _take_stacks(self) -> list[Record]:
        from pyrun.orted.head.stacks import take_stacks

        self._step("Taking the ranks' stacks")
        jobs = [self._runtime.events.jobs[job] for job in self._machine.attempt.alive]
        return [*await take_stacks(jobs, self._runtime.exchange, self._runtime.nodes)]

    # While it runs.

    def _receive(self, message: tree.JobMessage) -> None:
        job, attempt, send = message.job, message.attempt, self._runtime.send
        match message:
            case tree.Output():
                self._streams.print(message)
            case tree.Printing():
                self._streams.note_activity()
            case tree.Stored() | tree.Kept() if self._transfers:
                self._streams.note_activity()
                self._transfers.from_nodes(message)
            case tree.SlowToEnd():
                self._ending().note_slow(message)
            case tree.Contribution(_, _, kind, number, data):
                send(tree.Release(job, attempt, kind, number, data))
                if number == 0:
                    self._step(f"All ranks of job {job} have reached {kind}")
            case tree.Waiting(_, _, kind, number):
                send(tree.Awaited(job, attempt, kind, number))
            case tree.StdinTaken(_, _, wanted):
                self._streams.taken(wanted)
            case tree.Started():
                self._started(job)
            case tree.Failed(_, _, failure) if job in self._spawning and failure.kind == "start":
                self._spawning.pop(job).answer(PyrunError(failure.detail, failure.remedy))
                self._handle(machine.SpawnFailed(job))
            case tree.Failed(_, _, failure):
                self._step(f"{failure.hosts[0]} tells of a failure in job {job}")
                self._handle(machine.Fault(failure))
            case tree.Ended(_, _, failures, exits, notes):
                self._step(f"All processes of job {job} have ended")
                self._notes += notes
                self._reasons += message.reasons
                self._exits += [] if job in self._machine.attempt.unspawned else exits
                self._handle(machine.RanksEnded(job, failures))
                self._change(job, state="ended")
            case tree.OutputEnded():
                self._step(f"All output of job {job} has arrived")
                (self._transfers.forget if self._transfers else send)(tree.Forget(job, attempt))
                if job != self.id:
                    self._remove(job)
                if self._end:
                    self._end.ask_slurm()
                self._handle(machine.OutputDelivered(job))

    def _started(self, job: int) -> None:
        self._step(f"The ranks of job {job} have started")
        if self._runtime.events.jobs[job].state == "starting":
            info = self._change(job, state="running")
            if spawning := self._spawning.pop(job, None):
                spawning.answer(info)
        if job == self.id and self._spec.stdin != STDIN_NONE:
            self._streams.open_input()

    def _note_signal(self, number: int) -> None:
        self._streams.signalled(number)
        self._handle(machine.SignalForwarded(number, time.time()))

    def _forward(self, number: int) -> None:
        self._note_signal(number)
        for job in self._machine.attempt.alive:
            self._runtime.send(tree.SignalRanks(job, self._machine.number, number))

    def _ending(self) -> "Ending":
        if not self._end:
            from pyrun.orted.head.job.ending import Ending

            queue, acts = self._runtime.scheduler.queue, (self._handle, self._tell)
            parts = self._spec, self._machine, self._scope
            self._end = Ending(self.id, *parts, *acts, lambda: bool(queue.ledger.nodes))
        return self._end

    # What the machine decides.

    def _handle(self, event: machine.Event) -> None:
        """An event that an action brings about waits until all of those actions are done."""
        if self._backlog is not None:
            self._backlog.append(event)
            return
        backlog = self._backlog = deque([event])
        while backlog:
            for action in self._machine.handle(backlog.popleft()):
                self._act(action)
        self._backlog = None
        if self._machine.attempt.failures and self._machine.phase in machine.LAUNCHED:
            self._ending().note_failures()

    def _act(self, action: machine.Action) -> None:
        runtime, attempt = self._runtime, self._machine.number
        match action:
            case machine.StartJob(job, job_map):
                self._start_job(job, job_map)
            case machine.Stop(jobs, number, spare_helpers):
                if self._spec.want_steps:
                    from pyrun.protocol.phrases import signal_name

                    self._step(f"Stopping the ranks with {signal_name(number)}")
                unasked = all(each.kind != "interrupt" for each in self._machine.attempt.failures)
                for job in jobs:
                    runtime.send(tree.StopRanks(job, attempt, int(number), spare_helpers, unasked))
                    self._change(job, state="stopping")
            case machine.StartGraceTimer():
                self._ending().start_grace(self._spec.grace)
            case machine.FreeSlots(job):
                runtime.scheduler.release(job)
            case machine.Restart(failures):
                self._release_port(self.id)
                self._tell(
                    client.Restarting(self.id, self._end_attempt(failures), self._machine.restarts)
                )
                self._streams.restart()
                self._change(self.id, state="queued", attempt=attempt, map=None)
            case machine.Settle():
                self._scope.after("settle", _SETTLE, self._handle, machine.Settled())
            case machine.AwaitRejoin(hosts):
                self._queueing.await_rejoin(hosts)
            case machine.Requeue():
                self._queueing.requeue()
            case machine.Finish(failures) if self._transfers:
                runtime.scheduler.release(self.id)
                self._transfers.fetch(partial(self._finish_with_results, failures))
            case machine.Finish(failures):
                self._finish(failures)

    def _finish_with_results(
        self, failures: list[Failure], notes: list[Note], unfetched: list[Failure]
    ) -> None:
        self._notes += notes
        self._finish(failures + unfetched)

    def _end_attempt(self, failures: list[Failure]) -> JobResult:
        if self._transfers:
            self._transfers.end_attempt()
        for job in self._family[1:]:  # They were placed, and never launched.
            self._remove(job)
        info, status = self._runtime.events.jobs[self.id], failures[0].status if failures else 0
        exits = self._end.finish(self._exits) if self._end else self._exits
        stacks = self._limits.end_attempt() if self._limits else []
        notes, self._notes, self._exits, self._end = merge_notes(self._notes), [], [], None
        if self._reasons:
            from pyrun.orted.diagnose.reasons import with_reason

            failures, self._reasons = with_reason(failures, self._reasons), []
        size, times = info.map.size if info.map else 0, (info.launched, time.time())
        return JobResult(
            self.id, status, size, failures, exits, *times, info.attempt, stacks, notes
        )

    def _finish(self, failures: list[Failure]) -> None:
        self._scope.close()
        result = self._end_attempt(failures)
        self._end_job(self.id)
        self._tell(client.Finished(self.id, result, self._queueing.refusal))
        self._remove(self.id)
        # With no cycle we are freed now, not by the collector's walk of the whole queue.
        self._limits = None
        self._queueing.close()

    def _abandon(self, error: Exception) -> None:
        """Our state may be anything, and the bug may be in `_finish`, so this does without it.

        The nodes kill a job that they are told to forget.
        """
        self._machine.phase, self._end, self._limits = Phase.DONE, None, None
        events, now = self._runtime.events, time.time()
        detail = f"An error in pyrun's head ended the job: {error!r}."
        remedy = "If the host was not short of memory or files, please report it."
        for job in reversed(self._family):
            info = events.jobs[job].replace(state="ended")
            self._runtime.send(tree.Forget(job, info.attempt))
            self._give_up(job)
            events.emit(JobChanged(info))
            if job == self.id:
                failure = Failure("refused", REFUSED, now, job, detail=detail, remedy=remedy)
                size = info.map.size if info.map else 0
                result = JobResult(
                    job, REFUSED, size, [failure], [], info.launched, now, info.attempt
                )
                refusal = Refusal.of(PyrunError(detail, remedy))
                _tell(events, job, client.Finished(job, result, refusal))
            events.emit(JobRemoved(info))

    def _give_up(self, job: int) -> None:
        """Let go of all that a job holds."""
        self._runtime.scheduler.release(job)
        self._release_port(job)
        if spawning := self._spawning.pop(job, None):
            spawning.answer(DisconnectedError("The job ended before its child had started."))

    def _release_port(self, job: int) -> None:
        if reservation := self._reservations.pop(job, None):
            host, cancel = reservation
            cancel()
            self._runtime.exchange.start(host, ReleasePort(job))

    def _end_job(self, job: int) -> None:
        self._give_up(job)
        if self._runtime.events.jobs[job].state != "ended":
            self._change(job, state="ended")

    def _remove(self, job: int) -> None:
        self._end_job(job)
        self._family.remove(job)
        self._runtime.events.emit(JobRemoved(self._runtime.events.jobs[job]))

    # Events.

    def _change(self, job: int, **changes: Any) -> JobInfo:
        info = self._runtime.events.jobs[job].replace(**changes)
        self._runtime.events.emit(JobChanged(info))
        return info

    def _tell(self, message: Record) -> None:
        _tell(self._runtime.events, self.id, message)

    def _step(self, text: str) -> None:
        if self._spec.want_steps:
            self._tell(client.Step(time.time(), text))


def _tell(events: EventStream, job: int, message: Record) -> None:
    events.emit(ForOwner(job, message))
