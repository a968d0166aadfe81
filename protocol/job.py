"""What a client asks for: one job, complete, so that the head never sees a command line.

Text that a rank must get byte for byte (arguments, variables, paths) is held as UTF-8 with
surrogate escapes, whatever the locale of either end: see `portable`.
"""

import os

from pyrun.protocol.frames import Bulk
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Placement
from pyrun.protocol.record import Record
from pyrun.protocol.wraps import Wrap

STDIN_ALL = -1
STDIN_NONE = -2
SECRET_VARIABLE = "PYRUN_SECRET"  # For copies on hosts that share no home. No rank gets it.
PRELOAD_AUTO, PRELOAD_NONE = "auto", "none"
MOST_GDBS = 1024  # For one job. Each takes some 100 MB on its node.
_LONGEST_TITLE = 1000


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
    make_cwd: bool = False  # Its node makes the directory, if that is missing.
    local_rank_at: int = 0  # If set, the argument, from the end, that gets the local rank added.
    wraps: list[Wrap] = []  # The outermost first.

    def spawned_by(self, parent: "App") -> "App":
        """With the parent's directory and variables, where it has none of its own."""
        cwd = os.path.join(parent.cwd, self.cwd) if self.cwd else parent.cwd
        return self.replace(cwd=cwd, env=parent.env | self.env, inherit=parent.inherit)


class ShippedFile(Bulk):
    """A file that each node writes to a folder of the job's own before the ranks start."""

    name: str  # Within that folder.
    mode: int  # With S_IFDIR it is a folder; with S_IFLNK a link, whose target is the data.
    data: bytes
    path: str = ""  # Absolute, where the caller has it: arguments that name it get the copy.
    changed: int = 0  # In nanoseconds.
    more: bool = False  # The next record has more of its data.


class Shipping(Record):
    """What a job ships, and what is fetched from its folders on the nodes."""

    sources: dict[str, str] = {}  # The caller's paths, by their names in the folder.
    streamed: list[str] = []  # Those names whose files follow the launch, and are not in it.
    size: int = 0  # Of all that is shipped,
    count: int = 0  # and how many files that is.
    globs: list[str] = []  # What to fetch; none is everything.
    limit: int | None = None  # Bytes to fetch, from all nodes together; None is the default.
    home: str = ""  # Where the client puts results. Without one, they stay on their nodes.
    nonce: str = ""  # It goes into the folders' names: on standby, every run is job 1.


class Torchrun(Record):
    """What a line with torchrun's flags asks of the nodes."""

    run_id: str = ""  # The client makes one up if need be.
    role: str = "default"
    signals: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    virtual_local_rank: bool = False
    numa_binding: str = ""
    one_thread: bool = False  # For each of the ranks that share a node, unless they are told more.
    log_folder: str = ""  # Of this run, if the user named a place for it.

    def attempt_folder(self, job_map: JobMap, node: str, attempt: int) -> str:
        """It holds a folder for each of the node's local ranks."""
        own = f"_{node}" if len(job_map.hosts) > 1 else ""
        return f"{self.log_folder}{own}/attempt_{attempt}"


class LogFile(Record):
    """A file that one of the caller's streams goes to."""

    path: str
    inode: int
    labelled: bool  # The caller marks or sorts lines by rank, so others' lines need a label.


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
    master_port: int | None = None  # 0 is a free one; so is None, unless the caller exports one.
    torchrun: Torchrun | None = None
    pmix_library: str | None = None
    name_server: bytes | None = None  # The content of its contact file.
    preload: list[str] = []  # Modules, perhaps with PRELOAD_AUTO; or PRELOAD_NONE alone.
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
    own_files: dict[str, str] = {}  # Arguments like /dev/fd/63, and how others name those files.

    # Variables that get no default from us, which would beat the user's Open MPI parameter files.
    in_files: list[str] = []
    shipping: Shipping | None = None
    pmi_port: bool = False  # Ranks get PMI_PORT in place of PMI_FD, whatever their command is.

    backtrace: bool = False  # Each rank has a tracer.

    want_usage: bool = False  # Sample what the ranks use. It needs `want_ranks`.
    want_profile: bool = False  # Each Python rank ends with the stream tree.PROFILE.

    gdb: list[int] | None = None  # The ranks that start under gdb; an empty list is all.
    attach_timeout: float = 300.0  # For a rank that waits for a terminal; 0 is no limit.
    error_terminal: tuple[int, int] | None = None  # As `terminal`, for the caller's stderr.
    batch_log: dict[int, list[LogFile]] = {}  # By stream, under Slurm: see orted/node/batch_log.py.

    def debugs(self, rank: int) -> bool:
        return self.gdb is not None and (not self.gdb or rank in self.gdb)

    @property
    def title(self) -> str:
        """What listings call it."""
        return (self.name or " : ".join(" ".join(app.argv) for app in self.apps))[:_LONGEST_TITLE]

    @property
    def elastic(self) -> bool:
        """Whether the job goes on when it loses or gains a node."""
        return self.placement.min_nodes is not None

    @property
    def may_restart(self) -> bool:
        return self.elastic or self.max_restarts > 0

    @property
    def asks_to_preload(self) -> bool:
        return self.preload not in ([], [PRELOAD_NONE])

    @property
    def named_preloads(self) -> list[str]:
        return [name for name in self.preload if name not in (PRELOAD_AUTO, PRELOAD_NONE)]
