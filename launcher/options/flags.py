"""The row that describes one option of a command, for the parser, the help and the reference.

    Flag("--np -n -c", "N", topic=RANKS, kind="count", per_app=True, help="Start N ranks.")

The parser hands on what was given as plain dicts, one for the job and one for each app, under
each flag's `key` ("np" here). A flag that was not given has no entry. The value is True for a flag
that takes nothing, the converted value for one that takes one, a tuple for one that takes
several, and a list of these if the flag `repeats`.
"""

from typing import Literal

# The topics of the help, in its order.
RANKS = "Ranks"
HOSTS = "Hosts"
PLACEMENT = "Placement and binding"
PROGRAM = "Programs and their environment"
OUTPUT = "Input and output"
FAILURES = "Time limits and failures"
DEBUGGING = "Debugging and profiling"
SWEEPS = "Sweeps and detached jobs"
SHOWING = "Looking before you run"
DAEMONS = "Reaching other hosts"
COPIES = "One copy of pyrun on each node"
UNIVERSES = "Running daemons, and connecting ranks"
COMPATIBILITY = "For other launchers' scripts"
GENERAL = "General"
TOPICS = (
    *(RANKS, HOSTS, PLACEMENT, PROGRAM, OUTPUT, FAILURES, DEBUGGING),
    *(SWEEPS, SHOWING, DAEMONS, COPIES, UNIVERSES, COMPATIBILITY, GENERAL),
)

# "count" is an int from 1 and "index" one from 0; "seconds" is a float. "file" and "directory"
# stay text: they only tell the shell what to complete. A tuple lists the words that are allowed.
# A "switch" takes no value but may be written --flag=no, as every setting without a value may.
Kind = Literal["text", "count", "index", "seconds", "file", "directory", "switch"] | tuple[str, ...]


class Flag:
    """One option. Not a Record: every start makes a hundred of these, and none travels."""

    __slots__ = ("help", "kind", "names", "per_app", "repeats", "setting", "topic", "values")

    def __init__(
        self,
        names: str,
        values: str = "",
        *,
        topic: str,
        help: str,
        kind: Kind = "text",
        per_app: bool = False,
        repeats: bool = False,
        setting: bool = False,
    ) -> None:
        # Our own name first. Each is also taken with the other number of dashes, and with _ for -.
        self.names = names.split()
        self.values = values.split()  # What the help calls each value that it takes.
        self.topic = topic
        self.help = help
        self.kind = kind
        self.per_app = per_app  # It belongs to the program that follows it, not to the job.
        self.repeats = repeats  # Otherwise, giving it again with another value is refused.
        self.setting = setting  # `variable` sets it, unless the command line does.

    @property
    def key(self) -> str:
        return self.names[0].lstrip("-").replace("-", "_")

    @property
    def variable(self) -> str:
        return f"PYRUN_{self.key.upper()}"
