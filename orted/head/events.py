"""The one stream of a universe's events. Clients, `pyorted ps`, the registry and the log read it.

Events are values: a reader can change nothing by them, and a reader that fails harms no other.
"""

import itertools
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Literal

from pyrun.protocol.errors import NotFoundError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import NodeInfo
from pyrun.protocol.record import Record

# "ended" is once no process is left; the job is listed until its output has been delivered.
JobState = Literal["queued", "starting", "running", "stopping", "ended"]


class JobInfo(Record):
    id: int
    root: int  # The submitted job that it is, or descends from by spawning.
    parent: int | None
    spec: JobSpec
    submitted: float
    state: JobState = "queued"
    attempt: int = 0
    map: JobMap | None = None  # From its launch on.
    name: str = ""  # Of this attempt: see tree.Launch.
    launched: float = 0.0


def no_such_job(number: int, universe: str) -> NotFoundError:
    return NotFoundError(
        f"There is no job {number} in the universe {universe}.",
        "It may have ended: `pyorted ps` lists the jobs.",
    )


def job_with_ranks(jobs: Mapping[int, JobInfo], number: int, universe: str) -> JobInfo:
    """For a tool that wants to look at them. The job that it returns has a map."""
    job = jobs.get(number)
    if job is None or job.state == "ended":
        raise no_such_job(number, universe)
    if not job.map:
        raise NotFoundError(
            f"Job {number} is still waiting, and has no ranks yet.",
            "`pyorted ps` shows the jobs that are ahead of it.",
        )
    return job


class JobChanged(Record):
    """The job is new, or has a new state. After "ended" a restart makes it "queued" again."""

    job: JobInfo


class JobRemoved(Record):
    """It is over for good."""

    job: JobInfo


class ForOwner(Record):
    """A message of protocol/client.py about a submitted job, with the job's number as ticket."""

    job: int
    message: Record


class NodeChanged(Record):
    name: str
    info: NodeInfo | None  # None if it is lost.


Event = JobChanged | JobRemoved | ForOwner | NodeChanged


class EventStream:
    def __init__(self) -> None:
        self.jobs: dict[int, JobInfo] = {}  # What the events so far come to.
        self.began = time.time()
        self.job_numbers = itertools.count(1)
        self._readers: list[Callable[[Event], None]] = []
        self._owners: dict[int, Callable[[Record], None]] = {}

    def subscribe(self, reader: Callable[[Event], None]) -> None:
        self._readers.append(reader)

    def follow(self, job: int, owner: Callable[[Record], None]) -> None:
        """`owner` gets the messages for the owner of this job, until it is removed."""
        self._owners[job] = owner

    def emit(self, event: Event) -> None:
        if isinstance(event, JobChanged):
            self.jobs[event.job.id] = event.job
        elif isinstance(event, JobRemoved):
            del self.jobs[event.job.id]
            self._owners.pop(event.job.id, None)
        elif isinstance(event, ForOwner) and (owner := self._owners.get(event.job)):
            owner(event.message)  # If it cannot be told, its job must fail.
        for reader in self._readers:
            try:
                reader(event)
            except Exception:
                traceback.print_exc()
