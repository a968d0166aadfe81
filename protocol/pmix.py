"""What a node daemon and the process that hosts libpmix say to each other, and ask of the others.

The host makes calls (protocol/calls.py) on behalf of its ranks: those below, the name server's,
and Spawn. Its daemon serves them or passes them on.
"""

from pyrun.protocol.frames import Bulk
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record

WILDCARD = 0xFFFFFFFE  # As a rank: all of its job.
ONE_UNIVERSE = (
    "Open MPI's jobs connect only within one universe: start one with `pyorted start NAME`, "
    "and give each pyrun --universe NAME."
)

Proc = tuple[str, int]  # A job's name, and a rank.


class Namespace(Record):
    """A job, as libpmix is told of it."""

    name: str
    job: int
    map: JobMap
    universe_size: int
    attempt: int = 0
    programs: list[tuple[str, str]] = []  # Each app's command line and directory.


# Daemon to host.


class Serve(Record):
    """The first message. Answered by Serving, or by the host's end."""

    library: str
    node: str
    folder: str  # For the ranks' shared memory and files. The host makes it.
    jobs: list[Namespace]
    # The library's folder, if it was copied out of a container. The host removes it.
    copy: str = ""


class AddJob(Record):
    """A job has spawned another one here."""

    namespace: Namespace


class DropJob(Record):
    """The host leaves when it has no job left."""

    name: str


# Host to daemon.


class Serving(Record):
    """libpmix now listens on a socket that has no name, but for this descriptor of the host's."""

    descriptor: int


class Connected(Record):
    """The calling rank has begun to use PMIx."""


class Finalized(Record):
    """It has ended that in good order."""


class Abort(Record):
    status: int
    message: str


class Log(Record):
    """A message of the MPI library's for the user."""

    text: str


class Fence(Bulk):
    """All of one job's ranks on this node have entered a fence of that job. Answered by Data."""

    data: bytes


# Between daemons, and on to their hosts.


class FetchData(Record):
    """What a rank has put, from the node that runs it. Answered by Data once it has committed."""

    node: str
    proc: Proc


class Data(Bulk):
    data: bytes


class Gather(Bulk):
    """Host to head: its share of an operation among any ranks of any jobs.

    Answered by Gathered when all the participants have been spoken for.
    """

    operation: str  # Those that differ in this do not meet.
    participants: list[Proc]
    shares: list[tuple[Namespace, int]]  # For how many participants of each job it speaks.
    data: bytes = b""


class Gathered(Bulk):
    number: int  # No other gather in this universe has it.
    jobs: list[Namespace]
    data: bytes
