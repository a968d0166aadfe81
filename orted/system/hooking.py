"""Getting the hook (inside/rank_hook.py) into the ranks that are Python, and into no others.

    script.py, -m MODULE      the interpreter runs inside/startup/main.py, which runs them
    python ARGS, a #! script  inside/startup/ goes first on PYTHONPATH, and its sitecustomize
                              takes it off again before the program begins

Any other program, a shell script that starts Python included, sees no change. Only under
--post-mortem does it get that PYTHONPATH too, and the Pythons that it starts then have our pdb.
For an exception that leaves such a Python waiting in MPI, see diagnose/stuck_finalize.py.
"""

import os

from pyrun.orted.inside import orders
from pyrun.orted.system.programs import Program
from pyrun.orted.system.python_command import is_python_name, parse, program_index
from pyrun.protocol.job import App, portable

_STARTUP = portable(os.path.dirname(os.path.abspath(orders.__file__))) + "/startup"
_RUNNER = f"{_STARTUP}/main.py"
_BEHIND_SCRIPT = "PYRUN_BEHIND_SCRIPT"
# These become the program that they are given, and do not look at PYTHONPATH.
_BECOMING = ("env", "nice", "nohup", "ionice", "chrt", "taskset", "numactl", "stdbuf", "setarch")


def hook(app: App, program: Program, environment: dict[str, str]) -> list[str]:
    """The argv to start. `environment`, the app's own, is changed if need be."""
    _unhook(environment)
    argv = app.argv
    if index := program_index(app):
        return [*argv[:index], _RUNNER, *argv[index:]]
    if not _is_python(argv):
        interpreter = program.interpreter
        if not _is_python(interpreter):
            if environment.get("PYRUN_POST_MORTEM") != "1":
                return argv
            environment[_BEHIND_SCRIPT] = "1"
        elif program.path.endswith(".py"):
            return [*interpreter, _RUNNER, argv[0] if "/" in argv[0] else program.path, *argv[1:]]
    if ":" not in _STARTUP:
        users = environment.get("PYTHONPATH")
        # An empty entry would stand for the current directory.
        rest = "" if users is None else f":{users}" if users else "/"
        environment["PYTHONPATH"] = _STARTUP + rest
    return argv


def tells_of_exceptions(argv: list[str], environment: dict[str, str]) -> bool:
    """Of a command and an environment as `hook` has left them."""
    on_path = environment.get("PYTHONPATH", "").startswith(_STARTUP)
    return _RUNNER in argv or (on_path and _BEHIND_SCRIPT not in environment)


def unhooked(app: App, program: Program, environment: dict[str, str]) -> list[str]:
    """As `hook`, for ranks that are forked with the hook in place: a #! line is spelled out."""
    _unhook(environment)
    argv = app.argv
    if is_python_name(argv[0]):
        return argv
    interpreter = program.interpreter
    if interpreter and os.path.basename(interpreter[0]) == "env":
        interpreter = "".join(interpreter[1:]).removeprefix("-S").split()
    if not (interpreter and is_python_name(interpreter[0])):
        return argv
    return [*interpreter, argv[0] if "/" in argv[0] else program.path, *argv[1:]]


def _unhook(environment: dict[str, str]) -> None:
    """A pyrun that runs as a rank passes on the variables that it started with, ours included."""
    environment.pop(_BEHIND_SCRIPT, None)
    first, colon, users = environment.get("PYTHONPATH", "").partition(":")
    if first.rstrip("/").endswith("/orted/inside/startup"):
        if colon or first.endswith("/"):
            environment["PYTHONPATH"] = users
        else:
            del environment["PYTHONPATH"]


def _is_python(argv: list[str]) -> bool:
    """Whether the command becomes a Python that will import our sitecustomize."""
    if argv and os.path.basename(argv[0]) in _BECOMING:
        for index, word in enumerate(argv[1:], 1):
            if is_python_name(word):
                return _imports_sitecustomize(argv[index:])
            is_option = word[:1] in "-0123456789" or "=" in word
            if "PYTHONPATH" in word or not (is_option or os.path.basename(word) in _BECOMING):
                break
        return False
    return bool(argv) and is_python_name(argv[0]) and _imports_sitecustomize(argv)


def _imports_sitecustomize(argv: list[str]) -> bool:
    return {"-I", "-E", "-S"}.isdisjoint(parse(argv).switches)
