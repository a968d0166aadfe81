"""Taking a Python command line apart, as the interpreter would."""

import os

from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import App
from pyrun.protocol.record import Record

_PLAIN_SWITCHES = [f"-{letter}" for letter in "bBdEIOPqRsSuv"]
_REMEDY = "Run python SCRIPT, python -m MODULE, python -c CODE or script.py, or drop --preload."


class PythonCommand(Record):
    interpreter: list[str]  # With its own options, each in a word of its own.
    switches: list[str]  # Those of them that take no value, and "-" for a program on stdin.
    kind: str = ""  # "-c", "-m", or nothing for a script.
    target: str | None = None  # None if it names no program.
    args: list[str] = []


def is_python_name(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith("python") and not name[6:].strip("0123456789.dmt")


def parse(argv: list[str]) -> PythonCommand:
    interpreter, words = argv[:1], iter(argv[1:])
    switches: list[str] = []

    def command(kind: str, target: str | None) -> PythonCommand:
        return PythonCommand(interpreter, switches, kind, target, list(words))

    for word in words:
        if word == "--" or not word.startswith("-"):
            script = next(words, "-") if word == "--" else word
            return command("", None if script == "-" else script)
        if word == "--check-hash-based-pycs":
            interpreter += word, next(words, "")
        elif word == "-":
            switches.append(word)
            break
        elif word.startswith("--"):
            interpreter.append(word)
            switches.append(word)
        else:
            for end, letter in enumerate(word[1:], 2):
                if letter in "cm":
                    return command(f"-{letter}", word[end:] or next(words, None))
                interpreter.append(f"-{letter}")
                if letter in "WX":
                    interpreter.append(word[end:] or next(words, ""))
                    break
                switches.append(f"-{letter}")
    return command("", None)


def program_index(app: App) -> int:
    """Where script.py or -m stands, behind the interpreter that pyrun put first; else 0.

    That interpreter may be any command, such as `uv run python`.
    """
    found = (at for at, word in enumerate(app.argv) if at and (word == "-m" or word[-3:] == ".py"))
    return next(found, 0) if app.python else 0


def preloadable(argv: list[str]) -> PythonCommand:
    """The command taken apart, if a warm process can stand in for it."""
    import shlex

    if not is_python_name(argv[0]):
        raise UsageError(
            f"--preload forks ranks from a Python interpreter, and {argv[0]} is not one.", _REMEDY
        )
    command = parse(argv)
    if odd := [switch for switch in command.switches if switch not in _PLAIN_SWITCHES]:
        words = shlex.join([os.path.basename(argv[0]), *odd])
        raise UsageError(f"--preload cannot stand in for {words}.", _REMEDY)
    if command.target is None:
        raise UsageError(f"--preload needs a program, and {shlex.join(argv)} names none.", _REMEDY)
    return command
