"""The messages between a client and the head. A client may also make calls (see calls.py).

A client numbers its submissions with tickets of its own choosing, and may have many at once. When
its link closes, they all end.
"""

from pyrun.protocol.calls import Refusal
from pyrun.protocol.frames import Bulk
from pyrun.protocol.job import App, JobSpec, ShippedFile
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Host, Placement
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult
from pyrun.protocol.settings import UniverseSettings

STDIN_CHUNK = 1 << 18


class Create(Record):
    """The first message to a new head: the universe that it is to be. Submissions may follow."""

    name: str
    hosts: list[Host]  # Empty for this machine alone.
    settings: UniverseSettings
    resident: bool = False  # It is meant for many jobs: it outlasts a lost node, which may rejoin.
    recovering: bool = False  # Its one job will restart, so it outlasts a lost node too.
    detached: bool = False  # Once ready, it no longer ends when this link closes.
    contact_file: str | None = None  # Admit nodes and clients from other hosts, and say so here.
    want_steps: bool = False
    names_only: bool = False  # It is a name server for other universes, and takes no jobs.
    node_range: tuple[int, int] | None = None  # Its one job can do with so few, and use so many.
    journal: str | None = None  # Of its detached jobs.


class Ready(Record):
    """All daemons have started; or some have not, and the head is leaving."""

    refusal: Refusal | None = None


class Starting(Record):
    """Sent now and then while daemons are slow to start."""

    up: int
    total: int


class Step(Record):
    """One line of the timed account that a client asked for."""

    time: float
    text: str


class TicketMessage(Record):
    ticket: int


# To the head.


class Submit(TicketMessage):
    spec: JobSpec
    is_model: bool = False  # For each SubmitAlike that follows.


class SubmitAlike(TicketMessage):
    """A job that differs from the client's model only in these fields.

    Most of a request is the caller's state. Decoding it each time slows short jobs by a tenth.
    """

    apps: list[App]
    name: str
    ship: list[ShippedFile]


class Forward(TicketMessage):
    """Send the ranks a signal, and let the job go on."""

    signal: int


class Interrupt(TicketMessage):
    """End the job with this signal, then with SIGKILL after its grace period."""

    signal: int
    why: str = ""  # If the client got no such signal: what became of it, such as "was killed".


class Input(TicketMessage):
    """One piece of stdin for each InputWanted; an empty one is its end.

    After Restarting the input begins anew. A request from before that is still answered, at once
    and with anything, and the head drops the answer.
    """

    data: bytes


class Written(TicketMessage):
    """Credit for a job's output: the lengths of the data, and OUTPUT_COST for each message."""

    job: int
    size: int


# To the client.


class Queued(TicketMessage):
    job: int
    needed: int
    free: int
    ahead: int


class Launched(TicketMessage):
    """A job is on its way to the nodes: the one submitted, again after a restart, or a child."""

    job: int
    parent: int | None
    map: JobMap
    attempt: int = 0
    restarts: int = 0  # Those that count towards --max-restarts: a change of size does not.
    node: str = ""  # If the client is one copy of several: its own.


class Mapped(TicketMessage):
    """For a client that wants to show the map: before Launched, or in place of it in a dry run."""

    map: JobMap
    topologies: Record | None  # A survey.Topologies, if the map was made from any.
    placement: Placement  # The job's, in the nodes' own names.


class InputWanted(TicketMessage):
    pass


class Printed(TicketMessage, Bulk):
    job: int
    rank: int
    stream: int
    time: float
    data: bytes


class Restarting(TicketMessage):
    result: JobResult  # Of the attempt that failed.
    restarts: int = 0  # As the next Launched will have it.


class Finished(TicketMessage):
    """The last message for a ticket."""

    result: JobResult
    refusal: Refusal | None = None  # Why it was never launched, if so.
