"""Starts waiting jobs as slots come free. The queue decides; this tells the jobs."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pyrun.orted.head.queue import Queue
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Placement


class Applicant(Protocol):
    """A waiting job. None of these may raise."""

    may_start: Callable[[], bool]

    def placed(self, job_map: JobMap) -> None: ...

    def refuse(self, error: PyrunError) -> None: ...

    def waits(self, size: int, free: int, ahead: int) -> None: ...


class Scheduler:
    def __init__(self) -> None:
        self.queue = Queue()
        self.open = True
        self._applicants: dict[int, Applicant] = {}
        self._new: list[tuple[int, int]] = []  # Jobs and their sizes.
        self._due = False

    def submit(
        self, job: int, placement: Placement, size: int, applicant: Applicant, first: bool
    ) -> None:
        self.queue.submit(job, placement, first)
        self._applicants[job] = applicant
        self._new.append((job, size))
        self.wake()

    def release(self, job: int) -> None:
        """The job no longer holds slots, or waits for any."""
        self.queue.release(job)
        self._applicants.pop(job, None)
        self.wake()

    def resume(self) -> None:
        """Some job that was not to start now may."""
        self.queue.unpark()
        self.wake()

    def wake(self) -> None:
        """In the next turn of the loop, so that no job runs in the middle of another's handling."""
        if not self._due and (self.queue.waiting or self._new):
            self._due = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        self._due, queue, applicants = False, self.queue, self._applicants
        if self.open:
            for job, outcome in queue.advance(lambda job: applicants[job].may_start()):
                if isinstance(outcome, PyrunError):
                    applicants.pop(job).refuse(outcome)
                else:
                    applicants.pop(job).placed(outcome)
        new, self._new = [each for each in self._new if each[0] in queue.waiting], []
        for ahead, (job, size) in enumerate(new, len(queue.waiting) - len(new)):
            applicants[job].waits(size, queue.ledger.free, ahead)
