"""A style is one launcher's way of reading a line. This module tells which one a line is in.

Launchers share spellings and differ in meanings: with `-ppn 2 -n 6` Hydra goes round the hosts
again, where Open MPI refuses. `--defaults` names the style. Otherwise the line's spellings tell
it, or the command's name, or the launcher's variables. A line that also names hosts or places
ranks in words that this launcher lacks was not written for it, and has pyrun's own style.
"""

from collections.abc import Callable, Mapping, Sequence

from pyrun.launcher.invocation import Invocation
from pyrun.launcher.options.flags import HOSTS, PLACEMENT, RANKS, Flag
from pyrun.launcher.options.reader import OptionReader, Options
from pyrun.protocol.record import Record

OURS = "pyrun"

Hook = Callable[[OptionReader, Mapping[str, str]], None]

# Flags that place ranks but that no other launcher has, so they say nothing about a line's origin.
_OUR_OWN = {"allocation", "defaults", "mapper", "cpus-per-rank", "gpus-per-rank", "gpus-per-node"}
# Flags that place ranks, though the help lists them under another topic.
_OLDER_PLACING = {
    *("pernode", "npersocket", "byslot", "bynode", "bycore"),
    *("bind_to_core", "bind_to_socket", "cpu_bind", "depth", "rr", "binding"),
}


class Style(Record):
    name: str  # As --defaults takes it.
    tells: str = ""  # Spellings that mark a line as this launcher's, each with its exact dashes.
    takes: str = ""  # Its other spellings that name hosts or place ranks; dashes do not matter.
    variables: tuple[str, ...] = ()  # Variables that mark a line. One that ends in _ is a prefix.
    # Spellings that others have too, and that mark a line where this launcher is `installed`.
    shares: str = ""
    installed: Callable[[Mapping[str, str]], bool] | None = None
    command: str = ""  # The name that marks a line, if pyrun is called by it.
    flags: Sequence[Flag] = ()  # Those that only it has. Every style of line may use them.
    speaks: Callable[[Options], bool] | None = None  # Whether it knows the flags' values too.
    translate: Hook | None = None  # Called for every line: obeys its flags and variables.
    apply: Hook | None = None  # Called after those, for a line of this style: gives its meanings.
    # Called last, for every line: adds to the request what no flag of ours stands for.
    finish: Callable[[Invocation, OptionReader, Mapping[str, str]], Invocation] | None = None


def choose_style(
    styles: Sequence[Style], reader: OptionReader, environ: Mapping[str, str], command: str
) -> str:
    """The name of the style of the words that have been read. Of two that fit, the first."""
    if named := reader.options.get("defaults") or environ.get("PYRUN_DEFAULTS"):
        return str(named).lower()
    placing = {
        _bare(name)
        for name, flag in reader.typed.items()
        if flag.topic in (RANKS, HOSTS, PLACEMENT) or flag.key in _OLDER_PLACING
    }
    fitting = [
        style
        for style in styles
        if placing <= _OUR_OWN | _vocabulary(style)
        and (not style.speaks or style.speaks(reader.options))
    ]
    spellings = {*reader.typed, *(name.replace("_", "-") for name in reader.typed)}
    for style in fitting:
        if command == style.command or not spellings.isdisjoint(style.tells.split()):
            return style.name
    for style in fitting:
        shared = not spellings.isdisjoint(style.shares.split())
        if any(_marks(variable, environ) for variable in style.variables):
            return style.name
        if shared and style.installed and style.installed(environ):
            return style.name
    return OURS


def _marks(variable: str, environ: Mapping[str, str]) -> bool:
    if variable.endswith("_"):
        return any(name.startswith(variable) for name in environ)
    return bool(environ.get(variable))


def _vocabulary(style: Style) -> set[str]:
    own = (name for flag in style.flags for name in flag.names)
    return set(map(_bare, (*style.tells.split(), *style.takes.split(), *own)))


def _bare(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
