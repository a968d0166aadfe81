"""The messages of a sweep: one request for many jobs, which the head expands as slots come free.

A client sends Begin, and steers with Forward and Interrupt as for a job. The last messages that it
gets are Summary and Finished.
"""

from pyrun.protocol.client import TicketMessage
from pyrun.protocol.frames import Bulk
from pyrun.protocol.job import JobSpec
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult


class Table(Bulk):
    """One --sweep. Its rows are the cells in `data`, or else the numbers from `first` on."""

    columns: list[str]
    count: int
    data: bytes = b""  # Row by row, each cell ended by a NUL.
    repeats: dict[int, int] = {}  # By row: which of several equal ones it is, from 2.
    first: int = 0
    digits: int = 0  # Numbers are padded to so many.


class Sweep(Record):
    spec: JobSpec  # With {NAME} in its texts.
    tables: list[Table]
    journal: str  # Absolute, as all paths here.
    count: str = ""  # The text of -n, if it has a {NAME}.
    output_dir: str = ""  # By default, a folder beside the journal.
    resume: bool = False
    retry_failed: bool = False
    max_failures: int = 0  # 0 is no limit.
    want_lines: bool = False


class Begin(TicketMessage):
    sweep: Sweep


class Progress(TicketMessage):
    total: int
    succeeded: int = 0  # Here and below, those of earlier runs too.
    failed: int = 0
    running: int = 0
    earlier: int = 0  # Of those that have ended.


class Recorded(TicketMessage):
    """A line that is in the journal now, and the folder of the case's output."""

    line: str
    folder: str


class CaseFailed(TicketMessage):
    """The first case that failed in some way."""

    case: str
    result: JobResult
    folder: str


class Cause(Record):
    text: str
    count: int
    cases: list[str]  # The first few.


class Summary(TicketMessage):
    progress: Progress
    causes: list[Cause]
    stopped: str = ""  # Why cases are left, as a sentence.
