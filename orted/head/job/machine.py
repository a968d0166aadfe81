"""The life of one submitted job: its attempts, and in each of them the jobs that it spawns.

Events in, actions out; no I/O and no clock. `JobDriver` carries the actions out.

    QUEUED -> PLACED -> RUNNING --failure, interrupt--> STOPPING --grace is over--> KILLING
      ^         ^          |                               |                           |
      |         |          +---------all output of all its jobs has ended--------------+--> DONE
      |         +--a restart, in the same slots------------+
      +--REJOINING <--a restart, after nodes were lost-----+

An elastic job also restarts when it loses or gains a node, and that does not count. A node's ranks
may die just before its daemon does, so after any other failure it is SETTLING for a moment.

A job holds its slots from its placement until no further attempt can follow. A failure anywhere
ends the whole family. The one that happened first is the cause, whichever message came first, so
the verdict waits until every node has reported.
"""

import signal
from enum import Enum

from pyrun.protocol.errors import REFUSED
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import Leaving, NodesLost
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, merge_failures

_SURVIVABLE = ("exit", "exception", "signal", "unfinalized")  # Under --keep-going.
# Another attempt would be wrong, or futile.
_FINAL = ("interrupt", "timeout", "start", "refused", "unconnected")
NO_WARNINGS = {signal.SIGTSTP, signal.SIGSTOP, signal.SIGCONT, signal.SIGWINCH}
_TO_SAVE = 600.0  # Seconds after any other signal in which an exit is the program's answer to it.
_TERMINATED = "Its daemon got SIGTERM, as from scancel, a time limit or a shutdown."
_OUTPUT_LOST = "The ranks had ended, but some of their output may be missing."


class Phase(Enum):
    QUEUED = "queued"
    PLACED = "placed"  # It has its slots, and waits for a port on its first node.
    RUNNING = "running"
    STOPPING = "stopping"
    KILLING = "killing"
    REJOINING = "rejoining"  # It waits for healthy nodes that were cut off with a lost one.
    SETTLING = "settling"
    DONE = "done"


LAUNCHED = (Phase.RUNNING, Phase.STOPPING, Phase.KILLING)


class Placed(Record):
    """The job itself, or one that it spawns, has been given its slots."""

    job: int
    map: JobMap


class DryRunMapped(Record):
    """The job was only to be mapped, and has been."""


class JobLaunched(Record):
    job: int


class Fault(Record):
    failure: Failure
    signal: int = signal.SIGTERM  # What the ranks are to be stopped with.


class SpawnFailed(Record):
    """A spawned job could not start. That is its parent's to deal with, and no failure of ours."""

    job: int


class SignalForwarded(Record):
    """The ranks were sent this signal. If they die of it, or save and exit, that is no accident."""

    signal: int
    time: float


class Overruled(Record):
    """The scheduler is ending the job. What has failed `since` then, or will, is only an effect."""

    cause: Failure
    since: float


class GraceExpired(Record):
    pass


class OutOfTime(Record):
    """The time limit has passed, perhaps while only output was left: no attempt may follow."""


class RanksEnded(Record):
    job: int
    failures: list[Failure]


class OutputDelivered(Record):
    job: int


class Rejoined(Record):
    """The nodes that were awaited are back, or their time is up."""


class Settled(Record):
    """No loss has followed the attempt's failure."""


class Resumed(Record):
    """The job has run under an earlier head, and come so far."""

    attempt: int
    restarts: int


Event = (
    (Placed | DryRunMapped | JobLaunched | RanksEnded | OutputDelivered | SpawnFailed)
    | (Fault | SignalForwarded | Overruled | GraceExpired | OutOfTime)
    | (NodesLost | Leaving | Rejoined | Settled | Resumed)
)


class StartJob(Record):
    job: int
    map: JobMap


class Stop(Record):
    jobs: list[int]
    signal: int
    spare_helpers: bool = False  # See tree.StopRanks.


class StartGraceTimer(Record):
    pass


class FreeSlots(Record):
    job: int


class Restart(Record):
    """The attempt is over with these failures, and another follows."""

    failures: list[Failure]


class Settle(Record):
    """Answered by Settled, after a moment."""


class AwaitRejoin(Record):
    hosts: list[str]


class Requeue(Record):
    """Trade the job's slots for a new map, ahead of all that wait."""


class Finish(Record):
    failures: list[Failure]  # The cause first; empty on success.


Action = (StartJob | Stop | StartGraceTimer | FreeSlots) | (
    Settle | Restart | AwaitRejoin | Requeue | Finish
)


class Attempt:
    def __init__(self) -> None:
        self.maps: dict[int, JobMap] = {}  # Of the jobs that are placed, until their output is in.
        self.unlaunched: set[int] = set()
        self.alive: list[int] = []  # Those that have processes.
        self.unspawned: set[int] = set()
        self.failures: list[Failure] = []
        self.resized = False  # It has lost a node, or was ended to take one in.


class JobMachine:
    def __init__(
        self, job: int, keep_going: bool, max_restarts: int, elastic: bool = False
    ) -> None:
        self.phase = Phase.QUEUED
        self.number = 0  # Of the attempt.
        self.restarts = 0  # Those that count.
        self.attempt = Attempt()
        self.gone: set[str] = set()  # Nodes that have left or were lost since its placement.
        self._job = job
        self._keep_going = keep_going
        self._max_restarts = max_restarts
        self._elastic = elastic
        self._slots: JobMap | None = None
        self._stranded: set[str] = set()
        self._overruled: Overruled | None = None
        self.forwarded: set[int] = set()  # The signals that ranks were sent on purpose.
        self._warned_until = 0.0

    def verdict(self) -> list[Failure]:
        """The present attempt's failures as far as they are known, the cause first."""
        if self._overruled is None:
            return merge_failures(self.attempt.failures)
        cause, since = self._overruled.cause, self._overruled.since
        return [*merge_failures(each for each in self.attempt.failures if each.time < since), cause]

    def handle(self, event: Event) -> list[Action]:
        attempt = self.attempt
        match self.phase, event:
            case Phase.DONE, _:
                return []
            case Phase.QUEUED | Phase.RUNNING, Placed(job, job_map):
                return self._place(job, job_map)
            case Phase.QUEUED, DryRunMapped():
                return self._conclude()
            case Phase.PLACED | Phase.RUNNING, JobLaunched(job):
                self.phase = Phase.RUNNING
                attempt.alive.append(job)
                attempt.unlaunched.remove(job)
                return []
            case _, RanksEnded(job, failures):
                attempt.alive.remove(job)
                attempt.failures += [] if job in attempt.unspawned else failures
                return self._free_slots(job)
            case _, OutputDelivered(job):
                del attempt.maps[job]
                return [] if attempt.maps.keys() - attempt.unlaunched else self._conclude()
            case _, Fault(Failure(kind="resize") as failure):
                if self.phase is not Phase.RUNNING or self._job not in attempt.alive:
                    return []
                attempt.resized = True
                return self._fault(failure, signal.SIGTERM)
            case Phase.QUEUED | Phase.PLACED | Phase.REJOINING | Phase.SETTLING, Fault(failure):
                self._allow_no_restart()
                attempt.failures.append(failure)
                return self._conclude()
            case _, Fault(failure, number):
                return [] if failure.job in attempt.unspawned else self._fault(failure, number)
            case _, SpawnFailed(job):
                attempt.unspawned.add(job)
                return [Stop([job], signal.SIGKILL)]
            case _, NodesLost() | Leaving():
                return self._lose(event)
            case Phase.REJOINING, Rejoined():
                self.phase, self._slots, self._stranded = Phase.QUEUED, None, set()
                return [Requeue()]
            case _, SignalForwarded(number, when):
                self.forwarded.add(number)
                if number not in NO_WARNINGS:
                    self._warned_until = when + _TO_SAVE
                return []
            case _, Overruled() as overruled:
                self._overruled = overruled
                return []
            case Phase.SETTLING, Settled():
                return self._conclude()
            case Phase.QUEUED, Resumed(number, restarts):
                self.number, self.restarts = max(self.number, number), max(self.restarts, restarts)
                return []
            case _, OutOfTime():
                self._allow_no_restart()
                return []
            case Phase.STOPPING, GraceExpired():
                return self._kill(spare_helpers=True)
            case _, GraceExpired() | Rejoined() | Settled():
                return []
        raise AssertionError(f"{event} in phase {self.phase.name}")

    def _allow_no_restart(self) -> None:
        self._max_restarts, self._elastic = self.restarts, False

    def _place(self, job: int, job_map: JobMap) -> list[Action]:
        if job == self._job:
            self.phase, self._slots = Phase.PLACED, job_map
        self.attempt.maps[job] = job_map
        self.attempt.unlaunched.add(job)
        return [StartJob(job, job_map)]

    def _lose(self, event: NodesLost | Leaving) -> list[Action]:
        """That is a failure only if the nodes have ranks of ours, or output that we await."""
        if self.phase is Phase.QUEUED and not self.number:
            return []
        attempt, faults = self.attempt, list[Failure]()
        names = [event.name] if isinstance(event, Leaving) else event.names
        self.gone.update(names)
        self._stranded.update(names[1:])
        settling = {self._job: self._slots} if self.phase is Phase.SETTLING and self._slots else {}
        for job, job_map in (attempt.maps or settling).items():
            hosts = [name for name in names if job_map.index_of(name) is not None]
            ended = job not in attempt.alive and job not in attempt.unlaunched
            if not hosts or job in attempt.unspawned:
                continue
            attempt.resized |= bool(attempt.failures) or not (ended and isinstance(event, Leaving))
            if ended and isinstance(event, Leaving):
                continue
            failure = Failure("node", REFUSED, event.time, job, [], hosts)
            if isinstance(event, Leaving):
                failure = failure.replace(
                    status=128 + signal.SIGTERM, detail=event.why or _TERMINATED
                )
            else:
                ranks = sorted(rank for host in hosts for rank in job_map.ranks_on(host))
                detail = f"The link to the daemon on {names[0]} was lost. {event.reason}"
                failure = failure.replace(
                    ranks=ranks, detail=detail + f" {_OUTPUT_LOST}" * (ended and not settling)
                )
            faults.append(failure)
        # Before the launch there is nothing to stop: a node that rejoins has given its slots away.
        if (faults and self.phase is Phase.PLACED) or (settling and attempt.resized):
            attempt.failures += faults
            return self._conclude()
        return [action for each in faults for action in self._fault(each, signal.SIGTERM)]

    def _fault(self, failure: Failure, number: int) -> list[Action]:
        failures = self.attempt.failures
        again = failure.kind == "interrupt" and any(
            (each.kind, each.signal) == ("interrupt", number) for each in failures
        )
        if not again:  # One `kill` may reach both the command and the head.
            failures.append(failure)
        if number == signal.SIGKILL:
            return self._kill(spare_helpers=False)
        if self.phase is not Phase.RUNNING:
            return []  # Fallout, or a scheduler's second SIGTERM: the grace period stands.
        if self._keep_going and failure.kind in _SURVIVABLE:
            return []
        self.phase = Phase.STOPPING
        return [Stop(list(self.attempt.alive), number), StartGraceTimer()]

    def _kill(self, spare_helpers: bool) -> list[Action]:
        self.phase = Phase.KILLING
        return [Stop(list(self.attempt.alive), signal.SIGKILL, spare_helpers)]

    def _free_slots(self, job: int) -> list[Action]:
        """Without waiting for the output, whose reader may be slow."""
        actions: list[Action] = [] if job == self._job else [FreeSlots(job)]
        alive = self.attempt.alive
        may_fail_yet = self._elastic or (alive and self.restarts < self._max_restarts)
        if self._slots and self._job not in alive and not (may_fail_yet or self._may_restart()):
            self._slots = None
            actions.append(FreeSlots(self._job))
        return actions

    def _may_restart(self) -> bool:
        free = self._elastic and self.attempt.resized
        return self._worth_repeating() and (free or self.restarts < self._max_restarts)

    def _worth_repeating(self) -> bool:
        failures = self.attempt.failures
        by_ranks = (each for each in failures if each.kind != "resize")
        final = any(each.kind in _FINAL or each.status - 128 in self.forwarded for each in by_ranks)
        return bool(failures) and not (final or self._overruled or self._has_heeded_a_warning())

    def _has_heeded_a_warning(self) -> bool:
        """Many programs save, and then exit with a status that tells their script to requeue."""
        cause = min(self.attempt.failures, key=lambda each: each.time)
        chosen = cause.kind == "exit" and cause.status <= 128  # Above, a wrapper tells of a crash.
        return chosen and cause.time < self._warned_until and not self.attempt.resized

    def _conclude(self) -> list[Action]:
        failures, resized = self.verdict(), self._elastic and self.attempt.resized
        in_doubt = self._elastic and not resized and self._worth_repeating()
        if in_doubt and self.phase is not Phase.SETTLING:
            self.phase = Phase.SETTLING
            return [Settle()]
        if not self._may_restart():
            self.phase = Phase.DONE
            return [Finish([each for each in failures if each.kind != "resize"] or failures)]
        if resized:  # What the other ranks made of the loss may have come first, but is no cause.
            failures.sort(key=lambda each: each.kind not in ("node", "resize"))
        self.number, self.restarts = self.number + 1, self.restarts + (not resized)
        self.attempt = Attempt()
        if self._slots and not self.gone and not self._elastic:
            return [Restart(failures), *self._place(self._job, self._slots)]
        self.phase = Phase.REJOINING
        return [Restart(failures), AwaitRejoin(sorted(self._stranded))]
