"""The life of one submission: its job, the jobs that this spawns, and its restarts.

Events in, actions out; no I/O and no clock. `Run` carries the actions out.

    WAITING --launched--> RUNNING --failure, interrupt--> STOPPING --grace is over--> KILLING
       ^                     |                               |                           |
       +------restart--------+---------all output of all its jobs has ended--------------+--> DONE

A failure anywhere ends the whole family. The one that happened first is the cause, whichever
message came first, so the verdict waits until every node has reported.
"""

import signal
from enum import Enum

from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, merge_failures

_SURVIVABLE = ("exit", "exception", "signal", "unfinalized")  # Under --keep-going.
# Another attempt would be wrong, or futile.
_FINAL = ("interrupt", "timeout", "start", "refused", "unconnected")


class State(Enum):
    WAITING = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    KILLING = "killing"
    DONE = "done"


class JobLaunched(Record):
    job: int


class Fault(Record):
    failure: Failure
    signal: int = signal.SIGTERM  # What the ranks are to be stopped with.


class Forwarded(Record):
    """A user has sent the ranks this signal. If they die of it, that was no accident."""

    signal: int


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


class OutputEnded(Record):
    job: int


Event = (
    JobLaunched
    | Fault
    | Forwarded
    | Overruled
    | GraceExpired
    | OutOfTime
    | RanksEnded
    | OutputEnded
)


class Stop(Record):
    jobs: list[int]
    signal: int
    spare_helpers: bool = False  # See tree.StopRanks.


class StartGraceTimer(Record):
    pass


class Restart(Record):
    failures: list[Failure]


class Finish(Record):
    failures: list[Failure]  # The cause first. None is success.


Action = Stop | StartGraceTimer | Restart | Finish


class RunMachine:
    def __init__(self, keep_going: bool, max_restarts: int) -> None:
        self.state = State.WAITING
        self.restarts = 0
        self._keep_going = keep_going
        self._max_restarts = max_restarts
        self._alive: list[int] = []  # Jobs that have processes,
        self._writing: set[int] = set()  # and those that have output to deliver.
        self._failures: list[Failure] = []
        self._overruled: Overruled | None = None
        self._intended: set[int] = set()  # The statuses that forwarded signals lead to.

    @property
    def cause(self) -> Failure | None:
        """As far as is known yet."""
        return next(iter(self._verdict()), None)

    def handle(self, event: Event) -> list[Action]:
        match self.state, event:
            case State.DONE, _:
                return []
            case State.WAITING | State.RUNNING, JobLaunched(job):
                self.state = State.RUNNING
                self._alive.append(job)
                self._writing.add(job)
                return []
            case State.WAITING, Fault(failure):
                self._failures.append(failure)
                return self._conclude()
            case _, Fault(failure, number):
                return self._fault(failure, number)
            case _, Forwarded(number):
                self._intended.add(128 + number)
                return []
            case _, Overruled() as overruled:
                self._overruled = overruled
                return []
            case _, OutOfTime():
                self._max_restarts = self.restarts
                return []
            case State.STOPPING, GraceExpired():
                return self._kill(spare_helpers=True)
            case _, RanksEnded(job, failures):
                self._alive.remove(job)
                self._failures += failures
                return []
            case _, OutputEnded(job):
                self._writing.remove(job)
                return [] if self._writing else self._conclude()
            case _, GraceExpired():
                return []
        raise AssertionError(f"{event} in state {self.state.name}")

    def _fault(self, failure: Failure, number: int) -> list[Action]:
        again = failure.kind == "interrupt" and any(
            (each.kind, each.signal) == ("interrupt", number) for each in self._failures
        )
        if not again:  # One `kill` may reach both the command and the head.
            self._failures.append(failure)
        if number == signal.SIGKILL:
            return self._kill(spare_helpers=False)
        if self.state is not State.RUNNING:
            return []  # Fallout, or a scheduler's second SIGTERM: the grace period stands.
        if self._keep_going and failure.kind in _SURVIVABLE:
            return []
        self.state = State.STOPPING
        return [Stop(list(self._alive), number), StartGraceTimer()]

    def _kill(self, spare_helpers: bool) -> list[Action]:
        self.state = State.KILLING
        return [Stop(list(self._alive), signal.SIGKILL, spare_helpers)]

    def _verdict(self) -> list[Failure]:
        if self._overruled is None:
            return merge_failures(self._failures)
        cause, since = self._overruled.cause, self._overruled.since
        return [*merge_failures(each for each in self._failures if each.time < since), cause]

    def _conclude(self) -> list[Action]:
        failures = self._verdict()
        every, self._failures = [*self._failures, *failures], []
        final = any(each.kind in _FINAL or each.status in self._intended for each in every)
        if failures and not final and self.restarts < self._max_restarts:
            self.state = State.WAITING
            self.restarts += 1
            return [Restart(failures)]
        self.state = State.DONE
        return [Finish(failures)]
