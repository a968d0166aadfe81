"""What a client asks for: one job, complete, so that the head never sees a command line.

Text that a rank must get byte for byte (arguments, variables, paths) is held as UTF-8 with
surrogate escapes, whatever the locale of either end: see `portable`.
"""

import os

from pyrun.protocol.frames import Bulk
from pyrun.protocol.placement import Placement
from pyrun.protocol.record import Record

STDIN_ALL = -1
STDIN_NONE = -2


def portable(text: str | bytes) -> str:
    """An argument, variable or path of this process, in the form that travels."""
    return os.fsencode(text).decode("utf-8", "surrogateescape")


def raw(text: str) -> bytes:
    """The bytes that `portable` text stands for."""
    return text.encode("utf-8", "surrogateescape")


def initial_environment() -> dict[str, str]:
    """The variables that this process was started with; Python adds LC_CTYPE to os.environ."""
    with open("/proc/self/environ", "rb", buffering=0) as file:
        entries = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
    return {name: value for name, equals, value in entries if name and equals}


class App(Record):
    """One program of a job. Its count and hosts are at the same index in the placement."""

    argv: list[str]
    cwd: str
    env: dict[str, str] = {}  # Set by name for this app: wins over all that is inherited.
    inherit: list[str] | None = None  # Which of the caller's variables it gets; None is all.
    python: bool = False  # It was given as script.py or -m MODULE, and we chose argv[0].


class ShippedFile(Bulk):
    """A file that each node writes to a folder of the job's own before the ranks start."""

    name: str
    mode: int
    data: bytes
    path: str = ""  # Absolute, where the caller has it: arguments that name it get the copy.


class JobSpec(Record):
    apps: list[App]
    placement: Placement

    # The caller's own state, which the ranks take on.
    env: dict[str, str] = {}
    host: str = ""  # Its host name: ranks elsewhere do without what only holds there.
    umask: int = 0o022
    limits: dict[int, tuple[int, int]] = {}  # Soft and hard, by RLIMIT_ number.
    terminal: tuple[int, int] | None = None  # Rows and columns, if its stdout is a terminal.

    output_pty: bool | None = None  # Whether the ranks' stdout is a pty; None is as they need.
    stdin: int = STDIN_NONE  # The rank that gets it, STDIN_ALL or STDIN_NONE.
    timeout: float | None = None
    stall_timeout: float | None = None
    grace: float = 25.0  # Just inside the 30 s that Slurm and Kubernetes allow.
    warning: tuple[int, float] | None = None  # A signal, and how long before the time is up.
    keep_going: bool = False
    max_restarts: int = 0

    no_env: list[str] = []  # Families of rank variables to leave out.
    master_addr: str | None = None
    master_port: int | None = None  # 0 is a free one; so is None, but a lone rank then gets none.
    pmix_library: str | None = None
    name_server: bytes | None = None  # The content of its contact file.
    preload: list[str] = []
    preload_path: list[str] = []  # Folders to look for those in, before all others.
    ship: list[ShippedFile] = []

    name: str = ""  # What listings call it; by default, its programs.
    want_map: bool = False  # Send the client the map before the launch.
    want_ranks: bool = False  # Report on every rank, not only on those that failed.
    want_returned: bool = False  # Ranks get the stream tree.RETURNED, and none gets stdin.
    want_steps: bool = False  # Tell the client of each step of the launch.
    dry_run: bool = False  # Stop after mapping.

    # More of the caller's state, which only the ranks on its own host take on.
    niceness: int | None = None
    cpus: list[int] = []  # Those that it may run on, by the kernel's numbers; none is any.
