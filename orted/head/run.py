"""One submission, from the queue to its result: feeds its machine, and does what that says."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyrun.mappers.mapping import needs_topology, without_hosts
from pyrun.orted.head import machine
from pyrun.orted.head.job import Job
from pyrun.orted.head.machine import RunMachine, State
from pyrun.orted.head.streams import Streams
from pyrun.orted.inside.orders import SLOW_HELPERS
from pyrun.orted.node.signal_relay import HOLD
from pyrun.orted.running import log
from pyrun.protocol import client, tree
from pyrun.protocol.calls import Refusal, Reply
from pyrun.protocol.errors import REFUSED, MappingError, PyrunError, UsageError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.notices import Note, Notice, merge_notes
from pyrun.protocol.placement import Placement
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind, JobResult, NodeExits
from pyrun.protocol.services import Port, ReservePort

if TYPE_CHECKING:
    from pyrun.orted.head.head import Head
    from pyrun.orted.head.slurm_ending import SlurmEnding
    from pyrun.orted.head.time_limits import TimeLimits

_REJOIN_POLL = 0.05
_BRIEF = 0.5  # A job that is over this soon after a failure has its report to tell of it.
_ALL_NODES = 0.25  # For them to say whom they wait for.


class Run:
    def __init__(
        self, head: "Head", ticket: int, spec: JobSpec, tell: Callable[[Record], None]
    ) -> None:
        self.head = head
        self.ticket = ticket
        self.spec = spec
        self.tell = tell  # Sends to the client.
        self.machine = RunMachine(spec.keep_going, spec.max_restarts)
        self.jobs: dict[int, Job] = {}  # Those that the nodes know of.
        self.root = head.new_job(spec, self)
        self.streams = Streams(self)
        self._exits: list[NodeExits] = []
        self._notes: list[Note] = []
        self._slow: list[tree.SlowToEnd] = []
        self._slurm: SlurmEnding | None = None
        self._lost: set[str] = set()
        self._stranded: set[str] = set()  # Lost only with their parent in the tree: they rejoin.
        self._refusal: Refusal | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._limits: TimeLimits | None = None
        self._cancel_reservation: Callable[[], None] = lambda: None

    # On the way to a launch.

    def enqueue(self) -> None:
        """The universe is ready."""
        self.head.nodes.resolve(self.spec, self._resolved, self.refuse)

    def _resolved(self, placement: Placement) -> None:
        if placement is not self.spec.placement:
            self.spec = self.spec.replace(placement=placement)
        wanted = self.spec.want_map or needs_topology(self.spec.placement)
        if wanted and self.head.nodes.unsurveyed:
            self.step("Asking the nodes for their topology")
            self.head.nodes.survey(self._join_queue, self.refuse)
        else:
            self._join_queue()

    def _restart(self, deadline: float) -> None:
        """Healthy nodes that were cut off with a lost one have until the deadline to rejoin."""
        if self._stranded - self.head.nodes.up.keys() and time.monotonic() < deadline:
            self._after("rejoin", _REJOIN_POLL, lambda: self._restart(deadline))
        else:
            self._stranded.clear()
            self.enqueue()

    def _join_queue(self) -> None:
        if self.machine.state is not State.WAITING:
            return
        queue, placement = self.head.queue, self.spec.placement
        try:
            if self._lost:
                placement = without_hosts(placement, self._gone())
            if not self.spec.apps or not all(app.argv for app in self.spec.apps):
                raise UsageError("There is no program to run.")
            if len(placement.apps) != len(self.spec.apps):
                raise UsageError("The placement is for another number of programs.")
            alone = queue.map_alone(placement)
            if self.spec.stdin >= alone.size:
                raise UsageError(
                    f"Rank {self.spec.stdin} cannot read stdin: the last rank is {alone.size - 1}.",
                    "Give --stdin one of the job's ranks, all or none.",
                )
        except PyrunError as error:
            self.refuse(error)
            return
        if self.spec.dry_run:
            self._show_map(alone)
            self._act(machine.Finish([]))
            return
        queue.submit(self.root.id, placement, first=self.machine.restarts > 0)
        self.head.advance()
        if self.root.id in queue.waiting:
            ahead = len(queue.waiting) - 1
            self.tell(
                client.Queued(self.ticket, self.root.id, alone.size, queue.ledger.free, ahead)
            )

    def _gone(self) -> set[str]:
        """The nodes that were lost while the job ran, and have not come back."""
        return self._lost - self.head.queue.ledger.nodes.keys()

    def refuse(self, error: PyrunError) -> None:
        if self.machine.state is State.WAITING:
            if self._gone():
                cause = f"The job cannot restart without {fold(sorted(self._gone()))}."
                error = MappingError(f"{cause}\n{error.message}", error.remedy)
            self._refusal = Refusal.of(error)
            self.fail("refused", REFUSED, detail=error.message, remedy=error.remedy)

    def placed(self, job_map: JobMap) -> None:
        """The queue has given the submitted job its nodes."""
        self._show_map(job_map)
        self.step(f"Mapped a job of size {job_map.size} onto {job_map.names}")
        self._cancel_reservation = self.launch(self.root, job_map)

    def launch(self, job: Job, job_map: JobMap) -> Callable[[], None]:
        """Launch once rank 0 has a port for PyTorch. Returns what cancels the wait for that."""
        job.map = job_map
        unasked = job_map.size == 1 and job.spec.master_port is None
        if unasked or "torch" in job.spec.no_env or job.spec.master_port:
            self._launch(job, job_map, job.spec.master_port or 0)
            return lambda: None

        def reserved(reply: Reply) -> None:
            # Without a port its node is lost, which fails the job as soon as it is launched.
            self._launch(job, job_map, reply.value.number if isinstance(reply.value, Port) else 0)

        return self.head.exchange.start(job_map.hosts[0], ReservePort(job.id), reserved)

    def _launch(self, job: Job, job_map: JobMap, port: int) -> None:
        head, spec = self.head, job.spec
        if job.parent and (self.machine.state is not State.RUNNING or job.parent not in self.jobs):
            head.retire(job)  # Its family came to an end while it waited for its port.
            return
        job.name, job.launched = head.new_launch_name(), time.time()
        self.jobs[job.id] = job
        self._handle(machine.JobLaunched(job.id))
        self.tell(client.Launched(self.ticket, job.id, job.parent, job_map))
        size = max(head.queue.capacity, job_map.size)
        address = spec.master_addr or head.nodes.address_of_first(job_map)
        attempt = self.machine.restarts
        head.send(
            tree.Launch(
                job.id,
                attempt,
                job.name,
                spec,
                job_map,
                size,
                job.parent,
                job.preput,
                address,
                port,
            )
        )
        head.set_state(job, "starting")
        if job is self.root and (spec.timeout or spec.stall_timeout or spec.warning):
            self._start_limits()
        if lost := [host for host in job_map.hosts if host not in head.nodes.up]:
            self.lose(lost, "It was lost as the job was launched.", time.time())

    def _show_map(self, job_map: JobMap) -> None:
        if self.spec.want_map:
            topologies = self.head.nodes.topologies(job_map)
            self.tell(client.Mapped(self.ticket, job_map, topologies, self.spec.placement))

    def _start_limits(self) -> None:
        from pyrun.orted.head.time_limits import TimeLimits

        self._limits = self._limits or TimeLimits(self, self._handle)
        self._limits.begin_attempt()

    # What happens to it.

    def receive(self, job: Job, message: tree.JobMessage) -> None:
        """A message from the nodes."""
        match message:
            case tree.Output():
                self.streams.print(message)
            case tree.Printing():
                self.streams.last_output = time.monotonic()
            case tree.SlowToEnd():
                self._slow.append(message)
                self._once("slow", _ALL_NODES, self._tell_slow)
            case tree.Contribution(_, _, kind, number, data):
                self.head.send(tree.Release(job.id, self.machine.restarts, kind, number, data))
                if number == 0:
                    self.step(f"All ranks of job {job.id} have reached {kind}")
            case tree.Waiting(_, _, kind, number):
                self.head.send(tree.Awaited(job.id, self.machine.restarts, kind, number))
            case tree.StdinTaken(_, _, wanted):
                self.streams.taken(wanted)
            case tree.Started():
                self._started(job)
            case tree.Failed(_, _, failure):
                self._failed(job, failure)
            case tree.Ended(_, _, failures, exits, notes):
                self._notes += notes
                self.step(f"All processes of job {job.id} have ended")
                self._exits += [] if job.stillborn else exits
                self._handle(machine.RanksEnded(job.id, [] if job.stillborn else failures))
                self.head.set_state(job, "ended")
                self.head.queue.release(job.id)
                self.head.advance()
            case tree.OutputEnded():
                self.step(f"All output of job {job.id} has arrived")
                del self.jobs[job.id]
                self.head.send(
                    tree.Forget(
                        job.id,
                        self.machine.restarts,
                    )
                )
                if job is not self.root:
                    self.head.retire(job)
                self._ask_slurm()
                self._handle(machine.OutputEnded(job.id))

    def _started(self, job: Job) -> None:
        self.step(f"The ranks of job {job.id} have started")
        if job.state == "starting":
            self.head.set_state(job, "running")
        if job is self.root:
            self.streams.open_input()

    def _failed(self, job: Job, failure: Failure) -> None:
        self.step(f"{failure.hosts[0]} tells of a failure in job {job.id}")
        if job.spawn_call and failure.kind == "start":
            job.stillborn = True
            job.spawn_call.refuse(PyrunError(failure.detail, failure.remedy))
            self.head.send(tree.StopRanks(job.id, self.machine.restarts, signal.SIGKILL))
        elif not job.stillborn:
            self._handle(machine.Fault(failure))

    def lose(self, hosts: list[str], reason: str, when: float) -> None:
        """A node and those below it are gone. That is a failure only if they had ranks of ours."""
        self._lost.update(hosts)
        self._stranded.update(hosts[1:])
        for job in list(self.jobs.values()):
            assert job.map
            ours = [host for host in hosts if job.map.index_of(host) is not None]
            if ours and job.state != "ended":
                ranks = sorted(rank for host in ours for rank in job.map.ranks_on(host))
                failure = Failure("node", REFUSED, when, job.id, ranks, ours, detail=reason)
                self._handle(machine.Fault(failure))

    def leave(self, host: str, when: float) -> None:
        self._lost.add(host)
        cause = "Its daemon got SIGTERM, as from scancel, a time limit or a shutdown."
        for job in self.alive():
            if job.map and job.map.index_of(host) is not None:
                failure = Failure("node", 128 + signal.SIGTERM, when, job.id, [], [host])
                self._handle(machine.Fault(failure.replace(detail=cause)))

    def forward(self, number: int) -> None:
        self.streams.signalled(number)
        self._handle(machine.Forwarded(number))
        for job in self.jobs.values():
            self.head.send(tree.SignalRanks(job.id, self.machine.restarts, number))

    def interrupt(self, number: int, detail: str = "") -> None:
        self.fail("interrupt", 128 + number, number, detail=detail)

    def fail(
        self, kind: FailureKind, status: int, number: int = 0, detail: str = "", remedy: str = ""
    ) -> None:
        """End the job for a reason that the head knows of, with this signal or SIGTERM."""
        failure = Failure(
            kind, status, time.time(), self.root.id, signal=number, detail=detail, remedy=remedy
        )
        self._handle(machine.Fault(failure, number or signal.SIGTERM))

    def alive(self) -> list[Job]:
        """Its jobs that have processes."""
        return [job for job in self.jobs.values() if job.state != "ended"]

    def step(self, text: str) -> None:
        if self.spec.want_steps:
            self.tell(client.Step(time.time(), text))

    # While it ends.

    def _note_fault(self, failure: Failure) -> None:
        in_slurm = "SLURM_JOB_ID" in os.environ
        if in_slurm and (failure.kind == "node" or failure.status == 128 + signal.SIGTERM):
            from pyrun.orted.head.slurm_ending import SlurmEnding

            self._slurm = self._slurm or SlurmEnding(self.root.id, failure.time)
            self._slurm.lost += failure.hosts if failure.kind == "node" and failure.ranks else []
            self._once("slurm", HOLD, self._ask_slurm)
        self._once("cause", _BRIEF + HOLD * in_slurm, self._tell_cause)

    def _ask_slurm(self) -> None:
        if not self._slurm:
            return
        self._slurm.ask(not self.head.queue.ledger.nodes and not self._slurm.lost)
        if cause := self._slurm.cause():
            self._handle(machine.Overruled(cause, self._slurm.since))
            # The user asked Slurm for that much time, unless --grace says otherwise.
            if self._slurm.time_left > self.spec.grace == JobSpec.grace:
                self._start_grace(self._slurm.time_left)

    def _tell_cause(self) -> None:
        from pyrun.orted.head.waiting import first_news

        cause, stopping = self.machine.cause, self.machine.state is not State.RUNNING
        if cause and self.alive() and (cause.kind != "interrupt" or cause.detail):
            self.tell(Notice(first_news(cause, self.root.id, stopping)))

    def _tell_slow(self) -> None:
        from pyrun.orted.head.waiting import waiting_for

        timer, now = self._timers.get("grace"), asyncio.get_running_loop().time()
        left = timer.when() - now if timer else self.spec.grace - SLOW_HELPERS
        if self.alive() and self.machine.state is not State.KILLING:
            self.tell(Notice(waiting_for(self._slow, self.root.id, left)))

    def _start_grace(self, seconds: float) -> None:
        self._after("grace", seconds, lambda: self._handle(machine.GraceExpired()))

    # What the machine decides.

    def _handle(self, event: machine.Event) -> None:
        if isinstance(event, machine.Fault) and self.machine.state is not State.DONE:
            self._note_fault(event.failure)
        for action in self.machine.handle(event):
            self._act(action)

    def _act(self, action: machine.Action) -> None:
        match action:
            case machine.Stop(jobs, number, spare_helpers):
                if self.spec.want_steps:
                    from pyrun.protocol.phrases import signal_name

                    self.step(f"Stopping the ranks with {signal_name(number)}")
                for job in jobs:
                    self.head.send(
                        tree.StopRanks(job, self.machine.restarts, int(number), spare_helpers)
                    )
                    self.head.set_state(self.jobs[job], "stopping")
            case machine.StartGraceTimer():
                self._start_grace(self.spec.grace)
            case machine.Restart(failures):
                self._cancel_timers()
                result = self._result(failures).replace(restarts=self.machine.restarts - 1)
                self.tell(client.Restarting(self.ticket, result))
                self.streams.close_input()
                self.root.map = None
                self.head.set_state(self.root, "queued")
                self._restart(time.monotonic() + self.head.root.settings.heartbeat_timeout)
            case machine.Finish(failures):
                self.machine.state = State.DONE
                self._cancel_timers()
                self._cancel_reservation()
                result = self._result(failures)
                log(f"Job {self.root.id} ended with status {result.status}.")
                self.head.retire(self.root)
                self.tell(client.Finished(self.ticket, result, self._refusal))
                # With no cycle it is freed now, not by a collection that walks the whole queue.
                del self.root.run, self.streams, self._limits

    def _result(self, failures: list[Failure]) -> JobResult:
        root, exits, self._exits = self.root, self._exits, []
        if self._slurm and self._slurm.cause():
            exits = self._slurm.as_stopped(exits)
        notes, self._notes, self._slow, self._slurm = merge_notes(self._notes), [], [], None
        status = failures[0].status if failures else 0
        size = root.map.size if root.map else 0
        restarts, stacks = self.machine.restarts, self._limits.end_attempt() if self._limits else []
        times = root.launched, time.time()
        return JobResult(root.id, status, size, failures, exits, *times, restarts, stacks, notes)

    def _once(self, name: str, delay: float, then: Callable[[], None]) -> None:
        """In each attempt."""
        if name not in self._timers:
            self._after(name, delay, then)

    def _after(self, name: str, delay: float, then: Callable[[], None]) -> None:
        if earlier := self._timers.get(name):
            earlier.cancel()
        self._timers[name] = asyncio.get_running_loop().call_later(delay, then)

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
