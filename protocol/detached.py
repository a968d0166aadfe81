"""Calls about detached jobs: those that the head itself owns, and remembers after their end."""

from typing import Literal

from pyrun.protocol.frames import Bulk
from pyrun.protocol.job import JobSpec
from pyrun.protocol.record import Record
from pyrun.protocol.sweeps import Sweep


class Detach(Record):
    """Answered by DetachedJob, once the head's journal has it."""

    work: JobSpec | Sweep


class DetachedJob(Record):
    job: int
    title: str
    submitted: float
    state: Literal["queued", "running", "ended", "lost"] = "queued"
    status: int | None = None
    cause: str = ""
    attempts: int = 0  # Those that have begun.
    ended: float | None = None


class AwaitJob(Record):
    """Answered by DetachedJob, when it has ended and its output is written."""

    job: int


class GetHistory(Record):
    pass


class History(Record):
    jobs: list[DetachedJob]


class ReadLog(Record):
    job: int
    stream: int
    position: int


class LogPiece(Bulk):
    data: bytes
    complete: bool  # Nothing will follow what the log has now.
