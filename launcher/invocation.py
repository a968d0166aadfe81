"""What a command line comes to: the request for the head, and what the client does about it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NoReturn

from pyrun.protocol.job import JobSpec
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

if TYPE_CHECKING:
    from pyrun.protocol.copies import Meeting
    from pyrun.protocol.sweeps import Sweep


class LogOptions(Record):
    """torchrun's logs. Streams are 1 for stdout and 2 for stderr, or their sum."""

    folder: str = ""
    redirects: dict[int | None, int] = {}  # Streams by local rank, or under None for all.
    tee: dict[int | None, int] = {}
    local_ranks: list[int] = []  # Those that are shown; none is all.
    filters: dict[int, list[str]] = {}  # By stream.
    prefix: str = "[${role_name}${local_rank}]:"


class DisplayOptions(Record):
    """What the client shows, and how. The head never hears of these."""

    prefix: Literal["tag", "label"] | None = None  # "[1,0]<stdout>:" or "[0] ".
    timestamp: bool = False
    output_dir: str | None = None
    collate: bool = False
    output_ranks: list[range] | None = None  # None is all.
    logs: LogOptions | None = None
    report: str | None = None
    summary: bool = False
    profile_to: str | None = None
    verbose: bool = False

    dry_run: bool = False
    json: bool = False
    display_map: bool = False
    report_bindings: bool = False
    display_allocation: bool = False

    def shows(self, rank: int) -> bool:
        """Whether this rank's output goes to the screen."""
        return self.output_ranks is None or any(rank in span for span in self.output_ranks)


class Caller(Record):
    """The command that a deputy stands in for (standby/deputies.py)."""

    pid: int
    environ: dict[str, str]
    surroundings: str  # Their fingerprint.
    exit: Callable[[int], NoReturn]  # Ends both, with this status.


class Invocation(Record):
    spec: JobSpec
    settings: UniverseSettings = UniverseSettings()
    universe: str | None = None  # A name, or the path of a contact file; None starts its own.
    display: DisplayOptions = DisplayOptions()
    check: bool = False
    style: str = "pyrun"  # Whose meanings the line was read with, as --defaults names it.
    notes: list[str] = []  # For the user, before anything starts.
    ending_signals: list[int] = []  # They end the job too, and are not just passed on.
    meeting: "Meeting | None" = None  # If the command is one copy of several.
    secret_file: str | None = None
    sweep: "Sweep | None" = None
    detach: bool = False
    standby: float = 0.0  # Seconds for which the daemons are to stay.
    caller: Caller | None = None  # If a deputy runs the command.
