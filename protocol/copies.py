"""The messages of a job that has one copy of pyrun on each node.

A copy is a client and the process that it forks. The process meets the others at an endpoint, where
one of them is also the head. From `Seated` on, its one link to the head carries both a node's
messages (tree.py) and a client's (client.py).
"""

from pyrun.protocol.calls import Refusal
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import Layout
from pyrun.protocol.membership import NodeInfo
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

IF_A_TASK_DIED = "If srun says that a task has exited, cancel the step; srun -K does so by itself."


class Meeting(Record):
    """Where a copy meets the others, and what it knows of its place among them."""

    host: str
    port: int
    least: int
    most: int
    run_id: str = "none"
    node_rank: int | None = None
    fixed: bool = False  # The node rank is this copy's alone. Else it only orders the copies.
    serves: bool | None = None  # Whether it is the head. None: if `host` is its own.
    complete: bool = False  # A scheduler has started all copies, so a wrong one is not replaced.
    patience: float = 600.0  # Seconds to wait for the head, and for `least` copies.
    last_call: float = 30.0  # And then for the others, up to `most`.
    address: str = ""  # Where ranks reach this node, if the user says so.
    source: str = ""  # What told all this, if no option did.

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def nodes(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}:{self.most}"


class Credentials(Record):
    """What the key is derived from."""

    secret: bytes
    origin: str  # For messages: a variable or a file.
    schedulers_job: str = ""

    def __repr__(self) -> str:  # Never the secret.
        return f"Credentials(from {self.origin})"


class Meet(Record):
    """A client's first message to its own process, in place of Create. One Submit follows."""

    name: str  # Of the universe, if this copy is to be its head.
    meeting: Meeting
    credentials: Credentials
    settings: UniverseSettings


class History(Record):
    """What a copy remembers of the job, for a head that has started afresh."""

    attempt: int = 0  # The number of the next one.
    restarts: int = 0  # Those that count towards --max-restarts.
    elapsed: float = 0.0  # Seconds since the first launch.
    nodes: int = 0  # Of the last attempt,
    seat: int | None = None  # and this copy's number among them.


class Arrive(Record):
    """A copy's first message to the head. The answer is Seated, Wait or a Refusal."""

    identity: str  # The same on each of its links.
    release: str
    meeting: Meeting
    node: NodeInfo  # With the name that it would like.
    spec: JobSpec  # Only what concerns the whole job.
    layout: Layout  # Its own ranks,
    refusal: Refusal | None = None  # or why it can have none.
    history: History = History()


class Seated(Record):
    name: str
    settings: UniverseSettings


class Wait(Record):
    """Another copy has this node rank. It may be one that is lost, which the head will notice."""

    refusal: Refusal
    seconds: float
