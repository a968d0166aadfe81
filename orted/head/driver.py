"""One submitted job, from the queue to its result: feeds its machine, and does what that says.

All of it runs in the job's scope, which each public method enters. An exception there ends this
job alone: see `_abandon`.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pyrun.mappers.mapping import needs_topology, without_hosts
from pyrun.orted.head import machine
from pyrun.orted.head.events import EventStream, ForOwner, JobChanged, JobInfo, JobRemoved
from pyrun.orted.head.machine import JobMachine, Phase
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.scheduler import Scheduler
from pyrun.orted.head.scope import JobScope
from pyrun.orted.head.streams import Streams
from pyrun.orted.inside.signals import ENDING
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol import client, tree
from pyrun.protocol.calls import Refusal, Reply
from pyrun.protocol.errors import REFUSED, DisconnectedError, MappingError, PyrunError, UsageError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.job import STDIN_NONE, JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import Leaving, NodesLost
from pyrun.protocol.notices import Note, merge_notes
from pyrun.protocol.placement import Placement
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult, NodeExits
from pyrun.protocol.services import Port, ReleasePort, ReservePort

if TYPE_CHECKING:
    from pyrun.orted.head.ending import Ending
    from pyrun.orted.head.time_limits import TimeLimits


class Runtime(NamedTuple):
    """What a job uses of its universe."""

    events: EventStream
    scheduler: Scheduler
    nodes: Nodes
    exchange: Exchange
    send: Callable[[Record], None]  # To the nodes.
    new_launch_name: Callable[[], str]


class Spawning(NamedTuple):
    """What goes with a spawned job until its ranks have started."""

    preput: dict[str, str]
    answer: Callable[[JobInfo | PyrunError], None]


class JobDriver:
    def __init__(
        self, runtime: Runtime, job: int, spec: JobSpec, may_start: Callable[[], bool]
    ) -> None:
        self.id = job
        self.may_start = may_start
        self._runtime = runtime
        self._spec = spec
        self._scope = JobScope(self._abandon)
        self._machine = JobMachine(job, spec.keep_going, spec.max_restarts)
        self._backlog: deque[machine.Event] | None = None
        self._streams = Streams(job, partial(_tell, runtime.events, job), runtime.send)
        self._family = [job]
        self._spawning: dict[int, Spawning] = {}
        self._reservations: dict[int, tuple[str, Callable[[], None]]] = {}  # Host, and cancel.
        self._exits: list[NodeExits] = []
        self._notes: list[Note] = []
        self._refusal: Refusal | None = None
        self._limits: TimeLimits | None = None
        self._end: Ending | None = None
        runtime.events.emit(JobChanged(JobInfo(job, job, None, spec, time.time())))

    @property
    def running(self) -> bool:
        return self._machine.phase is Phase.RUNNING

    @property
    def finished(self) -> bool:
        return self._machine.phase is Phase.DONE

    def start(self, refusal: PyrunError | None = None) -> None:
        if refusal:
            self.refuse(refusal)
        else:
            self._when(lambda: self._runtime.nodes.opened, self._resolve)

    # From the scheduler.

    def placed(self, job_map: JobMap) -> None:
        self._scope.run(self._handle, machine.Placed(self.id, job_map))

    def refuse(self, error: PyrunError) -> None:
        self._scope.run(self._refuse, error)

    def waits(self, size: int, free: int, ahead: int) -> None:
        self._scope.run(self._tell, client.Queued(self.id, self.id, size, free, ahead))

    # From the nodes.

    def receive(self, message: tree.JobMessage) -> None:
        launched = message.job in self._machine.attempt.maps
        if launched and message.attempt == self._machine.restarts:
            self._scope.run(self._receive, message)

    def lose(self, news: NodesLost | Leaving) -> None:
        self._scope.run(self._handle, news)

    def spawn(self, child: JobInfo, job_map: JobMap, spawning: Spawning) -> None:
        """Launch a job that one of its ranks has asked for, in the slots that it was given."""
        self._family.append(child.id)
        self._spawning[child.id] = spawning
        self._runtime.events.emit(JobChanged(child.replace(attempt=self._machine.restarts)))
        self._scope.run(self._handle, machine.Placed(child.id, job_map))

    # From its owner, and from tools.

    def written(self, job: int, size: int) -> None:
        self._scope.run(self._streams.written, job, size)

    def input(self, data: bytes) -> None:
        self._scope.run(self._streams.input, data)

    def orphan(self) -> None:
        self._scope.run(self._streams.orphan)

    def forward(self, number: int) -> None:
        if number in ENDING and self._runtime.events.jobs[self.id].state == "queued":
            self.interrupt(number)  # No rank is there to get it, and it must not be lost.
        else:
            self._scope.run(self._forward, number)

    def interrupt(self, number: int, detail: str = "") -> None:
        failure = Failure("interrupt", 128 + number, time.time(), self.id, signal=number)
        self._scope.run(self._handle, machine.Fault(failure.replace(detail=detail), number))

    # On the way to the queue.

    def _when(self, condition: Callable[[], bool], then: Callable[..., None], *args: Any) -> None:
        """Go on once the universe's nodes are so, unless the job has ended by then."""
        self._runtime.nodes.when(
            lambda: self.finished or condition(),
            partial(self._scope.run, then, *args),
        )

    def _resolve(self) -> None:
        """Turn the job's names for hosts into the nodes' own."""
        names, spec = self._runtime.nodes.names, self._spec

        async def look_up() -> None:
            try:
                self._await_nodes(await names.looked_up(spec))
            except PyrunError as error:
                self._refuse(error)

        try:
            if names.unknown(spec):
                self._scope.start("look-up", look_up())
            else:
                self._await_nodes(names.renamed(spec.placement, spec.host))
        except PyrunError as error:
            self._refuse(error)

    def _await_nodes(self, placement: Placement) -> None:
        nodes = self._runtime.nodes
        if placement is not self._spec.placement:
            self._spec = self._spec.replace(placement=placement)
        wanted = self._spec.want_map or needs_topology(placement)
        if wanted and nodes.want_topologies():
            self._step("Asking the nodes for their topology")
        self._when(partial(nodes.settled, wanted), self._join_queue, wanted)

    def _join_queue(self, needs_topologies: bool) -> None:
        spec, scheduler, placement = self._spec, self._runtime.scheduler, self._spec.placement
        try:
            if needs_topologies and self._runtime.nodes.survey_error:
                raise self._runtime.nodes.survey_error
            if self._machine.gone:
                placement = without_hosts(placement, self._gone())
            if not spec.apps or not all(app.argv for app in spec.apps):
                raise UsageError("There is no program to run.")
            if len(placement.apps) != len(spec.apps):
                raise UsageError("The placement is for another number of programs.")
            alone = scheduler.queue.map_alone(placement)
            if spec.stdin >= alone.size:
                raise UsageError(
                    f"Rank {spec.stdin} cannot read stdin: the last rank is {alone.size - 1}.",
                    "Give --stdin one of the job's ranks, all or none.",
                )
        except PyrunError as error:
            self._refuse(error)
            return
        if spec.dry_run:
            self._show_map(alone)
            self._finish([])
            return
        scheduler.release(self.id)  # An earlier attempt's slots. No job can take them before us.
        scheduler.submit(self.id, placement, alone.size, self, first=self._machine.restarts > 0)

    def _gone(self) -> set[str]:
        """The nodes that were lost while the job ran, and have not come back."""
        return self._machine.gone - self._runtime.scheduler.queue.ledger.nodes.keys()

    def _refuse(self, error: PyrunError) -> None:
        if gone := self._gone():
            cause = f"The job cannot restart without {fold(sorted(gone))}."
            error = MappingError(f"{cause}\n{error.message}", error.remedy)
        self._refusal = Refusal.of(error)
        failure = Failure("refused", REFUSED, time.time(), self.id, detail=error.message)
        self._handle(machine.Fault(failure.replace(remedy=error.remedy)))

    # Launching.

    def _start_job(self, job: int, job_map: JobMap) -> None:
        """Launch once rank 0 has a port for PyTorch."""
        spec = self._runtime.events.jobs[job].spec
        if job == self.id:
            self._show_map(job_map)
            self._step(f"Mapped a job of size {job_map.size} onto {job_map.names}")
        unasked = job_map.size == 1 and spec.master_port is None
        if unasked or "torch" in spec.no_env or spec.master_port:
            self._launch(job, job_map, spec.master_port or 0)
            return

        def reserved(reply: Reply) -> None:
            self._launch(job, job_map, reply.value.number if isinstance(reply.value, Port) else 0)

        host, arrive = job_map.hosts[0], partial(self._scope.run, reserved)
        self._reservations[job] = host, self._runtime.exchange.start(host, ReservePort(job), arrive)

    def _launch(self, job: int, job_map: JobMap, port: int) -> None:
        runtime, attempt = self._runtime, self._machine.restarts
        if job != self.id and not self.running:
            return  # Its family is coming to an end, and will take it along.
        name = runtime.new_launch_name()
        info = self._change(job, state="starting", map=job_map, name=name, launched=time.time())
        spec, size = info.spec, max(runtime.scheduler.queue.capacity, job_map.size)
        address = spec.master_addr or runtime.nodes.address_of_first(job_map)
        preput = self._spawning[job].preput if job in self._spawning else {}
        self._tell(client.Launched(self.id, job, info.parent, job_map))
        runtime.send(
            tree.Launch(job, attempt, name, spec, job_map, size, info.parent, preput, address, port)
        )
        self._reservations.pop(job, None)  # The node lets go of the port with the job.
        self._handle(machine.JobLaunched(job))
        if job == self.id and (spec.timeout or spec.stall_timeout or spec.warning):
            self._limits = self._limits or self._new_limits()
            self._limits.begin_attempt()

    def _new_limits(self) -> "TimeLimits":
        from pyrun.orted.head.time_limits import TimeLimits

        return TimeLimits(
            *(self.id, self._spec, self._machine, self._scope, self._streams),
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

    def _show_map(self, job_map: JobMap) -> None:
        if self._spec.want_map:
            topologies = self._runtime.nodes.topologies(job_map)
            self._tell(client.Mapped(self.id, job_map, topologies, self._spec.placement))

    # While it runs.

    def _receive(self, message: tree.JobMessage) -> None:
        job, attempt, send = message.job, message.attempt, self._runtime.send
        match message:
            case tree.Output():
                self._streams.print(message)
            case tree.Printing():
                self._streams.stir()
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
                self._exits += [] if job in self._machine.attempt.unspawned else exits
                self._handle(machine.RanksEnded(job, failures))
                self._change(job, state="ended")
            case tree.OutputEnded():
                self._step(f"All output of job {job} has arrived")
                send(tree.Forget(job, attempt))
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

    def _forward(self, number: int) -> None:
        self._streams.signalled(number)
        self._handle(machine.SignalForwarded(number))
        for job in self._machine.attempt.alive:
            self._runtime.send(tree.SignalRanks(job, self._machine.restarts, number))

    def _ending(self) -> "Ending":
        if not self._end:
            from pyrun.orted.head.ending import Ending

            queue, acts = self._runtime.scheduler.queue, (self._handle, self._tell)
            parts = self._spec.grace, self._machine, self._scope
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
        runtime, attempt = self._runtime, self._machine.restarts
        match action:
            case machine.StartJob(job, job_map):
                self._start_job(job, job_map)
            case machine.Stop(jobs, number, spare_helpers):
                if self._spec.want_steps:
                    from pyrun.protocol.phrases import signal_name

                    self._step(f"Stopping the ranks with {signal_name(number)}")
                for job in jobs:
                    runtime.send(tree.StopRanks(job, attempt, int(number), spare_helpers))
                    self._change(job, state="stopping")
            case machine.StartGraceTimer():
                self._ending().start_grace(self._spec.grace)
            case machine.FreeSlots(job):
                runtime.scheduler.release(job)
            case machine.Restart(failures):
                self._release_port(self.id)
                self._tell(client.Restarting(self.id, self._end_attempt(failures)))
                self._streams.restart()
                self._change(self.id, state="queued", attempt=attempt, map=None)
            case machine.AwaitRejoin(hosts):
                patience = runtime.nodes.settings.heartbeat_timeout
                self._scope.after("rejoin", patience, self._handle, machine.Rejoined())
                self._when(partial(runtime.nodes.are_back, hosts), self._handle, machine.Rejoined())
            case machine.Requeue():
                self._scope.cancel("rejoin")
                self._resolve()
            case machine.Finish(failures):
                self._finish(failures)

    def _end_attempt(self, failures: list[Failure]) -> JobResult:
        for job in self._family[1:]:  # They were placed, and never launched.
            self._remove(job)
        info, status = self._runtime.events.jobs[self.id], failures[0].status if failures else 0
        exits = self._end.finish(self._exits) if self._end else self._exits
        stacks = self._limits.end_attempt() if self._limits else []
        notes, self._notes, self._exits, self._end = merge_notes(self._notes), [], [], None
        size, times = info.map.size if info.map else 0, (info.launched, time.time())
        return JobResult(
            self.id, status, size, failures, exits, *times, info.attempt, stacks, notes
        )

    def _finish(self, failures: list[Failure]) -> None:
        self._machine.phase = Phase.DONE
        self._scope.close()
        result = self._end_attempt(failures)
        self._end_job(self.id)
        self._tell(client.Finished(self.id, result, self._refusal))
        self._remove(self.id)
        self._limits = None  # With no cycle we are freed now, not by a walk of the whole queue.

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
