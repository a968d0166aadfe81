"""The calls behind pyorted's tools: what a universe is doing, and ending its jobs or all of it.

Times are on the head's clock, memory is in bytes, and CPU time is in seconds.
"""

from pyrun.protocol.record import Record
from pyrun.protocol.usage import RankFigures

# To the head.


class GetStatus(Record):
    """Answered with Status."""


class NodeStatus(Record):
    name: str
    state: str  # "up", "leaving" or "lost".
    slots: int = 0  # As stated, or else its cores.
    used: int = 0
    cores: int = 0
    pid: int = 0  # Of its daemon.
    used_cpus: str = ""  # Those that bound jobs hold, folded.
    used_gpus: str = ""
    reason: str = ""  # Why it is lost.


class Status(Record):
    name: str
    state: str  # "starting", "ready" or "stopping".
    resident: bool
    host: str
    pid: int
    release: str
    started: float
    now: float
    running: int
    queued: int
    nodes: list[NodeStatus]
    contact_file: str | None
    log: str | None


class ListJobs(Record):
    """Answered with Jobs."""

    most_queued: int | None = None  # None is all of them.


class JobStatus(Record):
    job: int
    title: str
    state: str
    size: int | None  # None while it waits for as many ranks as there are slots.
    hosts: str  # Folded.
    parent: int | None
    restarts: int
    submitted: float
    launched: float | None


class Jobs(Record):
    now: float
    jobs: list[JobStatus]  # Those that have been launched, then the queue in its order.
    more_queued: int


class MeasureNodes(Record):
    """Answered with Measurements, soon even if a node has gone silent."""

    idle_too: bool = False  # Also the nodes that have no ranks.
    ranks: bool = True
    watch: float = 0.0  # Also give the ranks' figures, and go on sampling them for so many seconds.


class RankUsage(Record):
    """A rank, together with the processes below it."""

    rank: int
    pid: int | None
    state: str  # "starting", "running", "sleeping", "stopped" or "exited".
    returncode: int | None = None
    cpu: float = 0.0
    memory: int = 0
    figures: RankFigures | None = None  # Only the difference of two has a meaning.


class PartUsage(Record):
    """All of a job's processes on a node, the detached ones too."""

    job: int
    cpu: float  # It starts anywhere: only the difference of two measurements has a meaning.
    memory: int
    ranks: list[RankUsage]
    blind: str = ""  # As in usage.NodeFigures.


class NodeUsage(Record):
    name: str
    clock: float  # The node's monotonic one.
    load: float
    memory: int
    memory_available: int
    parts: list[PartUsage]


class Measurements(Record):
    nodes: list[NodeUsage]
    silent: list[str]


class KillJob(Record):
    """End a job and its family, as its client's Interrupt does. Answered when no rank is left."""

    job: int
    signal: int


class SignalJob(Record):
    """Send a job's ranks a signal, and let it go on. Answered at once."""

    job: int
    signal: int


class StopUniverse(Record):
    """Answered at once. The head hangs up when nothing else is left."""


# From the head to a node.


class Measure(Record):
    """Answered with NodeUsage."""

    ranks: bool
    watch: float = 0.0
