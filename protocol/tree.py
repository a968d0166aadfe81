"""The messages of a job between the head and the node daemons.

Those that go down reach each daemon that has ranks of the job at or below it. Those that go up
are merged on the way, so that a daemon sends its parent one where each of its children sent one.
"""

from pyrun.protocol.frames import Bulk
from pyrun.protocol.job import JobSpec, ShippedFile
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, NodeExits, Reason

STDOUT = 1
STDERR = 2
RETURNED = 3  # The stream, and the descriptor, on which a rank of `pyrun.call` gives its result.
PROFILE = 4  # The stream of a rank's packed usage.RankProfile, which its daemon sends.

# Output that a sender may have under way. Each message counts for its data and a fixed cost, so
# that short lines cannot pile up either. A receiver gives credit back in steps.
OUTPUT_WINDOW = 1 << 19
CLIENT_WINDOW = 1 << 22
OUTPUT_COST = 512
CREDIT_STEP = 1 << 18


class JobMessage(Record):
    job: int
    attempt: int  # How often the job had been restarted. A message for another attempt is dropped.


# Down.


class Launch(JobMessage):
    name: str  # "family@N": no other job on any of its hosts has it, nor an earlier attempt.
    spec: JobSpec
    map: JobMap
    universe_size: int  # The slots of all nodes.
    parent: int | None = None  # The job that spawned it.
    preput: dict[str, str] = {}  # What the parent put into its key store.
    master_addr: str = ""  # Where the other ranks reach rank 0's node,
    master_port: int = 0  # and ports that are held free there. With 0, a job's only node chooses.
    jax_port: int = 0
    restarts: int = 0  # The earlier attempts that count towards --max-restarts.
    node_slots: int = 0  # Of a job's only node, if they are for many jobs to share.


class SignalRanks(JobMessage):
    signal: int


class StopRanks(JobMessage):
    """A signal that is meant to end the ranks: an exit from now on is no failure of their own."""

    signal: int
    spare_helpers: bool = False  # With SIGKILL: what has had no signal yet gets SIGTERM first.
    spare_writers: bool = False  # A rank that is writing a file gets the signal afterwards.


class Stdin(JobMessage, Bulk):
    """The next piece of input, or its end if empty. The next follows after StdinTaken."""

    data: bytes


class Files(JobMessage):
    """The next piece of what the job ships. The client sends more as Stored comes back."""

    files: list[ShippedFile]
    last: bool
    problem: str  # Why the client cannot go on.


class Credit(JobMessage):
    size: int


class Release(JobMessage, Bulk):
    """Every rank has entered this round; `data` is all that they brought, joined."""

    kind: str
    round: int
    data: bytes


class Awaited(JobMessage):
    """Some rank has waited a while in this round: one that exits without entering it fails."""

    kind: str
    round: int


class Forget(JobMessage):
    """The job is over on every node."""


# Up.


class Started(JobMessage):
    """Each rank has been started, or has been given up on."""


class Failed(JobMessage):
    """At once: it does not wait behind the job's output. Ended repeats it."""

    failure: Failure


class Contribution(JobMessage, Bulk):
    kind: str
    round: int
    data: bytes


class Waiting(JobMessage):
    kind: str
    round: int


class Output(JobMessage, Bulk):
    """Whole lines, unless a line was too long or too slow to wait for."""

    rank: int
    stream: int
    time: float
    data: bytes


class Printing(JobMessage):
    """For --stall-timeout: a line is growing, though there is no Output of it yet."""


class SlowToEnd(JobMessage):
    """Once from each node that is still waiting for ranks that were stopped, or for helpers."""

    host: str
    ranks: list[int]
    helpers: list[str]  # Their commands.


class StdinTaken(JobMessage):
    wanted: bool  # Whether any rank would read more.


class Stored(JobMessage):
    """Every node has written so many pieces of Files. With 0 they are ready for the first."""

    pieces: int


class Kept(JobMessage):
    """Before Ended: ranks have left files in the job's folder, for the client to fetch."""

    host: str
    folder: str


class Ended(JobMessage):
    """No process of the job is left, though some of its output may be."""

    failures: list[Failure]
    exits: list[NodeExits]
    notes: list[Note] = []
    reasons: list[Reason] = []


class OutputEnded(JobMessage):
    """Follows Ended, and the last Output."""
