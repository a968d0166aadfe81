"""How node daemons form a tree, watch each other and leave: the messages, and the arithmetic."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from pyrun.protocol.contact import Contact
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

T = TypeVar("T")


def split(hosts: Sequence[T], fanout: int) -> list[Sequence[T]]:
    """At most `fanout` runs of neighbours, even in length. The first of each leads the rest."""
    runs = min(fanout, len(hosts))
    return [hosts[len(hosts) * run // runs : len(hosts) * (run + 1) // runs] for run in range(runs)]


class Machine(Record):
    """What a daemon runs on, whatever the user called it."""

    identity: str = ""  # Equal for the daemons of one machine; empty if it cannot be told.
    hostname: str = ""
    addresses: list[str] = []


class NodeInfo(Record):
    name: str
    cores: int
    threads: int
    address: str  # Where other nodes reach it.
    pid: int
    slots: int | None = None  # If the daemon was started with a count of its own.
    machine: Machine = Machine()
    quota: int = 0  # The CPUs' worth of time that its cgroup may use; 0 is no limit.


class StartFailure(Record):
    hosts: list[str]
    step: Literal[
        "launcher", "interpreter", "stdin", "import", "connect", "listen", "lost", "parent"
    ]
    launcher: str  # The program that was to start them: "ssh", "srun".
    words: str  # Its last output.
    timed_out: bool = False
    address: str = ""  # What the daemon was to connect back to.


class Join(Record):
    """A daemon's first message to the parent it wants."""

    name: str


class Adopt(Record):
    """Parent to child: you are in, and are to gather these hosts below you."""

    universe: str
    settings: UniverseSettings  # With the launcher and the fan-out decided.
    below: list[Host]
    time_left: float  # To report on them.
    head: Contact | None = None  # Where to rejoin after losing the parent; None is to leave.
    patience: float = 0.0  # For how long to try.


class Redirect(Record):
    """Head to a daemon that did not know its parent: it listens here."""

    addresses: list[str]
    port: int


class Listening(Record):
    """Up: these daemons, when they come, are to be redirected to me."""

    names: list[str]
    where: Redirect


class Progress(Record):
    """Up, during a slow start: this many more daemons have come."""

    count: int


class Joined(Record):
    """Up, once the whole subtree has come or been given up on."""

    nodes: list[NodeInfo]
    failures: list[StartFailure] = []


class NodesLost(Record):
    """Up: the first of these is out of reach, and the others were below it."""

    names: list[str]
    reason: str
    time: float


class Leaving(Record):
    """Up: this daemon got SIGTERM. It stops its ranks, and goes once their jobs are over."""

    name: str
    time: float
    why: str = ""  # If it was something else.


class Signalled(Record):
    """Up: Slurm has sent this daemon's step a signal, as it does to warn of the job's end."""

    signal: int


class Ping(Record):
    """Child to parent, as a heartbeat."""

    sent: float


class Pong(Record):
    sent: float
    answered: float  # On the head's clock, by which the child sets its own.


class Shutdown(Record):
    """Down: end everything, and leave for good."""
