"""Keeping an exception in one job's handling from the daemon and from its other jobs.

A daemon does two things for a job, each in a scope of its own: it runs the local ranks, and it
relays the job's messages between its parent and its children. If either raises, the error is
logged, the job fails, the ranks concerned are killed, and the parent still gets Started, Ended
and OutputEnded, once each. There is no I/O here.
"""

import signal
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Protocol

from pyrun.orted.running import log
from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.reduce import Member, Reduction
from pyrun.protocol import tree
from pyrun.protocol.errors import REFUSED
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind

Up = Callable[[Record], None]


class JobOnNode(Protocol):
    """One attempt's ranks on this node: a LocalJob, or a stand-in that has no processes.

    It sends Started, Ended and OutputEnded up, in that order, unless it is abandoned first.
    """

    def start(self) -> None: ...

    def send(self, message: Record, /) -> None:
        """Take a message that has come down the tree."""

    def stop(self, number: int, /) -> None:
        """End the ranks with this signal, since the daemon is to leave."""

    def signal_from_step(self, number: int, /) -> None:
        """Slurm has sent the daemon a signal that is meant for the ranks."""

    def abandon(self, then: Callable[[], None], /) -> None:
        """Kill the ranks and let go of everything. Call `then` when no process is left."""


class _Reports:
    """What goes up for a job. After an exception, only what the parent is still owed."""

    def __init__(self, launch: tree.Launch, host: str, now: Callable[[], float], up: Up) -> None:
        self.key = launch.job, launch.attempt
        self.owed: list[type[tree.JobMessage]] = [tree.Started, tree.Ended, tree.OutputEnded]
        self.failure: Failure | None = None
        self.forgotten = False  # Until then a failure may follow even OutputEnded.
        self._host, self._now, self._up = host, now, up

    def send(self, message: Record) -> None:
        if not self.forgotten and not self.failure:
            self._up(message)
            if self.owed and type(message) is self.owed[0]:
                del self.owed[0]

    def fail(self, error: Exception) -> bool:
        """Returns whether this is the job's first exception here."""
        job = self.key[0]
        with suppress(OSError, MemoryError):
            log(f"An error in pyrun has failed job {job}.")
            traceback.print_exception(error)
        if self.failure:
            return False
        detail, remedy = f"A bug in pyrun failed the job: {error!r}.", "Please report it."
        if isinstance(error, MemoryError):
            detail, remedy = "pyrun's daemon ran out of memory.", "Leave more of it free there."
        elif isinstance(error, ImportError):
            detail = f"pyrun's daemon cannot load a part of itself: {error}."
            remedy = "If pyrun was upgraded or removed there, start the universe again."
        kind: FailureKind = "start" if tree.Started in self.owed else "node"
        self.failure = Failure(
            kind, REFUSED, self._now(), job, [], [self._host], detail=detail, remedy=remedy
        )
        return True

    def tell_failure(self) -> None:
        if self.failure and not self.forgotten:
            self._up(tree.Failed(*self.key, self.failure))

    def conclude(self) -> None:
        while self.owed and self.failure and not self.forgotten:
            kind = self.owed.pop(0)
            self._up(
                tree.Ended(*self.key, [self.failure], []) if kind is tree.Ended else kind(*self.key)
            )


class IsolatedJob:
    """The job's ranks on this node, as a member of its relay."""

    def __init__(
        self, launch: tree.Launch, host: str, now: Callable[[], float], relay: "JobRelay"
    ) -> None:
        self.launch = launch
        self._relay = relay
        self._redirected: Up | None = None
        self._reports = _Reports(launch, host, now, self._up)
        self._scope = Scope(self._fail)
        self._job: JobOnNode | None = None

    def start(self, make: Callable[[Up, Scope], JobOnNode]) -> None:
        try:
            self._job = make(self._reports.send, self._scope)
            self._job.start()
        except Exception as error:
            self._fail(error)

    def send(self, message: Record) -> None:
        if isinstance(message, tree.Forget):
            self._reports.forgotten = True
            self._abandon()
        else:
            self._call(lambda job: job.send(message))

    def stop(self, number: int) -> None:
        self._call(lambda job: job.stop(number))

    def signal_from_step(self, number: int) -> None:
        self._call(lambda job: job.signal_from_step(number))

    def redirect(self, up: Up) -> bool:
        """The parent is lost: what would go to it goes here. Returns whether any is to come."""
        self._redirected = up
        return bool(self._reports.owed)

    def _call(self, method: Callable[[JobOnNode], None]) -> None:
        if self._job and not self._reports.failure:
            self._scope.run(method, self._job)

    def _up(self, message: Record) -> None:
        if self._redirected:
            self._redirected(message)
        elif isinstance(message, tree.JobMessage):
            self._relay.up(self, message)

    def _fail(self, error: Exception) -> None:
        if self._reports.fail(error):  # Not now: the job's own code may be on the stack.
            self._scope.call_soon(self._reports.tell_failure)
            self._scope.call_soon(self._abandon)

    def _abandon(self) -> None:
        job, self._job = self._job, None
        try:
            if job:
                job.abandon(self._reports.conclude)
                return
        except Exception as error:
            self._reports.fail(error)
        self._reports.conclude()


class JobRelay:
    """The job's Reduction. If that raises, we only wait for the members to kill their ranks."""

    def __init__(self, launch: tree.Launch, host: str, now: Callable[[], float], up: Up) -> None:
        self.attempt = launch.attempt
        self.scope = Scope(self._fail)
        self._reports = _Reports(launch, host, now, up)
        self._members: list[Member] = []
        self._running: set[Member] = set()
        self._reduction: Reduction | None = None

    def add(self, member: Member) -> None:
        """It has been given the launch."""
        self._members.append(member)
        self._running.add(member)

    def open(self, members: Collection[Member], readers: Collection[Member], window: int) -> None:
        job, attempt = self._reports.key
        up = self._reports.send
        self._reduction = Reduction(job, attempt, members, readers, up, window)

    def down(self, message: tree.JobMessage) -> None:
        if isinstance(message, tree.Forget):
            self._reports.forgotten = True
            self._tell_all(message)
            self._members, self._reduction = [], None
            self._running.clear()
        elif self._reduction:
            self.scope.run(self._reduction.down, message)

    def up(self, member: Member, message: tree.JobMessage) -> None:
        if self._reduction:
            self.scope.run(self._reduction.up, member, message)
        if isinstance(message, tree.Ended):
            self._ended(member)

    def drop(self, member: Member) -> None:
        """A child is lost."""
        if self._reduction:
            self.scope.run(self._reduction.drop, member)
        self._ended(member)

    def _ended(self, member: Member) -> None:
        self._running.discard(member)
        if self._reports.failure:
            self.scope.call_soon(self._conclude)

    def _tell_all(self, message: Record) -> None:
        for member in self._members:
            self.scope.run(member.send, message)

    def _fail(self, error: Exception) -> None:
        if self._reports.fail(error):
            self._reduction = None
            kill = tree.StopRanks(*self._reports.key, int(signal.SIGKILL))
            self.scope.call_soon(self._reports.tell_failure)
            self.scope.call_soon(self._tell_all, kill)
            self.scope.call_soon(self._conclude)

    def _conclude(self) -> None:
        if not self._running:
            self._reports.conclude()
