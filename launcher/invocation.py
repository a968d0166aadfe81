"""What a command line comes to: the request for the head, and what the client does about it."""

from typing import Literal

from pyrun.protocol.job import JobSpec
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings


class DisplayOptions(Record):
    """What the client shows, and how. The head never hears of these."""

    prefix: Literal["tag", "label"] | None = None  # "[1,0]<stdout>:" or "[0] ".
    timestamp: bool = False
    output_dir: str | None = None
    collate: bool = False
    output_ranks: list[range] | None = None  # None is all.
    report: str | None = None
    verbose: bool = False

    dry_run: bool = False
    json: bool = False
    display_map: bool = False
    report_bindings: bool = False
    display_allocation: bool = False

    def shows(self, rank: int) -> bool:
        """Whether this rank's output goes to the screen."""
        return self.output_ranks is None or any(rank in span for span in self.output_ranks)


class Invocation(Record):
    spec: JobSpec
    settings: UniverseSettings = UniverseSettings()
    universe: str | None = None  # A name, or the path of a contact file; None starts its own.
    display: DisplayOptions = DisplayOptions()
    check: bool = False
