"""What goes before a rank's own command: the commands of --wrap, or the tracer of --backtrace.

All else about a rank follows from its own command, so that a wrapper hides neither Python nor
Open MPI from us.
"""

import os
import re
import shutil
from collections.abc import Mapping

from pyrun.orted.system.programs import Program, find
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import App, portable, raw
from pyrun.protocol.tree import Launch

_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is a shell's.


class NoWrapper(PyrunError):
    """A command of --wrap cannot be run here."""


def wrapped_commands(
    launch: Launch,
    host: str,
    ranks: list[int],
    app: App,
    program: Program,
    argv: list[str],
    environment: Mapping[str, str],
) -> dict[int, list[str]]:
    """By rank, for those of one app's that do not start with `argv` itself. For a thread."""
    search_path = environment.get("PATH", os.defpath)
    if not launch.spec.elastic and "PYRUN_CASE" not in app.env:  # Else the size varies.
        for wrap in app.wraps:
            wrap.check(launch.map.size)
    own = argv
    if (
        program.path
        and "/" not in argv[0]
        and not shutil.which(raw(argv[0]), path=os.fsdecode(raw(search_path)))
    ):
        own = [f"./{argv[0]}", *argv[1:]]  # We look in the directory too, and a wrapper does not.
    commands = {}
    for rank in ranks:
        values = {"rank": str(rank), "host": host, "attempt": str(launch.attempt)}
        prefix = []
        for wrap in filter(lambda each: each.covers(rank), app.wraps):
            words = [_filled(word, values, app.env) for word in wrap.argv]
            if not find(words[0], app.cwd, search_path) and program.directory:
                raise _no_wrapper(words[0], app.cwd)
            prefix += words
        if prefix:  # It gets no tracer, which would keep out a wrapper that uses ptrace itself.
            commands[rank] = prefix + own
        elif launch.spec.debugs(rank) and not launch.parent:
            pass  # A process has one tracer, and this one's is gdb.
        elif launch.spec.backtrace and (path := find(argv[0], app.cwd, search_path)):
            from pyrun.orted.diagnose.crash.traces import tracer_command

            path = argv[0] if "/" in argv[0] else portable(path)  # A script sees it as its $0.
            commands[rank] = tracer_command(launch, host, rank, path) + argv
    return commands


def _filled(word: str, values: Mapping[str, str], variables: Mapping[str, str]) -> str:
    """With a sweep's columns too. In one pass, so that braces in a value stay as they are."""

    def value(field: re.Match[str]) -> str:
        name = field[1]
        otherwise = variables.get("PYRUN_CASE", field[0]) if name == "case" else field[0]
        return values.get(name) or variables.get(f"PYRUN_CASE_{name.upper()}", otherwise)

    return _FIELD.sub(value, word)


def _no_wrapper(name: str, cwd: str) -> NoWrapper:
    cause = f"Cannot run {name}, the command of --wrap"
    if "/" in name and os.path.exists(raw(os.path.join(cwd, name))):
        return NoWrapper(f"{cause}: permission denied.", "It must be an executable file.")
    if "=" in name:
        return NoWrapper(f"{cause}: not found.", f"To set a variable, write: env {name} COMMAND")
    return NoWrapper(f"{cause}: not found.", "Install it there, or check its name and PATH.")
