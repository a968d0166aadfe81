"""A job's way to its slots, at first and after it has lost nodes.

It waits for the universe's nodes, for the look-up of its host names, for topologies and perhaps for
its roster, and then in the queue. The job's machine hears `Placed` in the end, or of a refusal.
"""

import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pyrun.mappers.mapping import needs_topology, on_hosts, without_hosts
from pyrun.orted.head.events import ForOwner
from pyrun.orted.head.job.machine import (
    DryRunMapped,
    Event,
    Fault,
    JobMachine,
    Phase,
    Placed,
    Rejoined,
    Resumed,
)
from pyrun.orted.head.job.runtime import Runtime
from pyrun.orted.head.job.scope import JobScope
from pyrun.protocol import client
from pyrun.protocol.calls import Refusal
from pyrun.protocol.errors import REFUSED, MappingError, PyrunError, UsageError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.job import MOST_GDBS, JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Placement
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure

if TYPE_CHECKING:
    from pyrun.orted.head.job.roster import Crew, Roster
    from pyrun.protocol.copies import History


class Queueing:
    """It is the scheduler's `Applicant`."""

    def __init__(
        self,
        runtime: Runtime,
        job: int,
        spec: JobSpec,
        machine: JobMachine,
        scope: JobScope,
        handle: Callable[[Event], None],
        may_start: Callable[[], bool],
        crew: "Crew | None",
    ) -> None:
        self.may_start = may_start
        self.refusal: Refusal | None = None
        self.elapsed = 0.0  # Of the job's time limit, under earlier heads.
        self._runtime, self._job, self._spec = runtime, job, spec
        self._machine, self._scope, self._handle = machine, scope, handle
        self._crew = crew
        self._roster: Roster | None = None

    # From the driver.

    def begin(self) -> None:
        self._when(lambda: self._runtime.nodes.opened, self._resolve)

    def show_map(self, job_map: JobMap) -> None:
        if self._spec.want_map:
            topologies = self._runtime.nodes.topologies(job_map)
            self._tell(client.Mapped(self._job, job_map, topologies, self._spec.placement))

    def launched(self) -> None:
        if self._roster:  # A node may have come since the roster was closed.
            self._roster.changed()

    def await_rejoin(self, hosts: list[str]) -> None:
        nodes = self._runtime.nodes
        self._scope.after("rejoin", nodes.settings.heartbeat_timeout, self._handle, Rejoined())
        self._when(partial(nodes.are_back, hosts), self._handle, Rejoined())

    def requeue(self) -> None:
        self._scope.cancel("rejoin")
        self._resolve()

    def close(self) -> None:
        """The job is over: let go of its driver."""
        self._handle = lambda _: None

    # From the scheduler.

    def placed(self, job_map: JobMap) -> None:
        self._scope.run(self._handle, Placed(self._job, job_map))

    def refuse(self, error: PyrunError) -> None:
        self._scope.run(self._refuse, error)

    def waits(self, size: int, free: int, ahead: int) -> None:
        self._scope.run(self._tell, client.Queued(self._job, self._job, size, free, ahead))

    # The steps, in order.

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
        if wanted and nodes.want_topologies() and self._spec.want_steps:
            self._tell(client.Step(time.time(), "Asking the nodes for their topology"))
        self._when(partial(nodes.settled, wanted), self._gather, wanted)

    def _gather(self, needs_topologies: bool) -> None:
        if not self._roster and (self._crew or (self._spec.elastic and self._runtime.for_one_job)):
            self._roster = self._new_roster()
        if self._roster:
            self._roster.gather(partial(self._join_queue, needs_topologies))
        else:
            self._join_queue(needs_topologies)

    def _new_roster(self) -> "Roster":
        from pyrun.orted.head.job.elastic import NamedHosts
        from pyrun.orted.head.job.roster import Roster

        def grow(why: str) -> None:
            failure = Failure("resize", 128 + signal.SIGTERM, time.time(), self._job, detail=why)
            self._handle(Fault(failure))

        nodes = self._runtime.nodes
        crew = self._crew or NamedHosts(self._spec.placement, nodes)
        roster = Roster(crew, self._scope, self._tell, self._refuse, grow)
        nodes.watchers.append(partial(self._scope.run, roster.changed))
        return roster

    def _join_queue(self, needs_topologies: bool, hosts: list[str] | None = None) -> None:
        spec, scheduler, placement = self._spec, self._runtime.scheduler, self._spec.placement
        try:
            if needs_topologies and self._runtime.nodes.survey_error:
                raise self._runtime.nodes.survey_error
            if hosts and self._crew and (job_map := self._crew.map_on(hosts)):
                self._start_as_placed(self._crew.history(), job_map)
                return
            if hosts:
                placement = on_hosts(placement, hosts)
            elif self._machine.gone:
                placement = without_hosts(placement, self._gone())
            _check_apps(spec, placement)
            alone = scheduler.queue.map_alone(placement)
            _check_ranks(spec, alone.size)
        except PyrunError as error:
            self._refuse(error)
            return
        if spec.dry_run:
            self.show_map(alone)
            self._handle(DryRunMapped())
            return
        scheduler.release(self._job)  # An earlier attempt's slots. No job can take them before us.
        scheduler.submit(self._job, placement, alone.size, self, first=self._machine.number > 0)

    def _start_as_placed(self, history: "History", job_map: JobMap) -> None:
        scheduler = self._runtime.scheduler
        self._handle(Resumed(history.attempt, history.restarts))
        self.elapsed = history.elapsed
        scheduler.release(self._job)
        self._handle(Placed(self._job, scheduler.queue.hold(self._job, job_map)))

    def _when(self, condition: Callable[[], bool], then: Callable[..., None], *args: Any) -> None:
        """Go on once the universe's nodes are so, unless the job has ended by then."""
        self._runtime.nodes.when(
            lambda: self._machine.phase is Phase.DONE or condition(),
            partial(self._scope.run, then, *args),
        )

    def _gone(self) -> set[str]:
        """The nodes that were lost while the job ran, and have not come back."""
        return self._machine.gone - self._runtime.scheduler.queue.ledger.nodes.keys()

    def _refuse(self, error: PyrunError) -> None:
        if not self._roster and (gone := self._gone()):
            cause = f"The job cannot restart without {fold(sorted(gone))}."
            error = MappingError(f"{cause}\n{error.message}", error.remedy)
        self.refusal = Refusal.of(error)
        failure = Failure("refused", REFUSED, time.time(), self._job, detail=error.message)
        self._handle(Fault(failure.replace(remedy=error.remedy)))

    def _tell(self, message: Record) -> None:
        self._runtime.events.emit(ForOwner(self._job, message))


def _check_apps(spec: JobSpec, placement: Placement) -> None:
    if not spec.apps or not all(app.argv for app in spec.apps):
        raise UsageError("There is no program to run.")
    if len(placement.apps) != len(spec.apps):
        raise UsageError("The placement is for another number of programs.")


def _check_ranks(spec: JobSpec, size: int) -> None:
    """Those that options name."""
    if spec.stdin >= size:
        raise UsageError(
            f"Rank {spec.stdin} cannot read stdin: the last rank is {size - 1}.",
            "Give --stdin one of the job's ranks, all or none.",
        )
    if spec.gdb and spec.gdb[-1] >= size:
        raise UsageError(
            f"--gdb names rank {spec.gdb[-1]}, but the last rank is {size - 1}.",
            "Give ranks that the job has.",
        )
    if spec.gdb == [] and size > MOST_GDBS:
        raise UsageError(f"--gdb takes up to {MOST_GDBS} ranks.", "Name some: --gdb 0-3.")
