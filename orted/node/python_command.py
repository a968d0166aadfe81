"""Taking a Python command line apart, so that a warm process can stand in for the interpreter."""

import os
import shlex

from pyrun.orted.node.hooking import is_python_name
from pyrun.protocol.errors import UsageError
from pyrun.protocol.record import Record

_REMEDY = "Run python SCRIPT, python -m MODULE, python -c CODE or script.py, or drop --preload."
_PLAIN_OPTIONS = "bBdEIOPqRsSuv"


class PythonCommand(Record):
    interpreter: list[str]  # With its own options.
    kind: str  # "-c", "-m", or nothing for a script.
    target: str
    args: list[str]


def parse(argv: list[str]) -> PythonCommand:
    if not is_python_name(argv[0]):
        raise UsageError(
            f"--preload forks ranks from a Python interpreter, and {argv[0]} is not one.", _REMEDY
        )
    interpreter, words = argv[:1], iter(argv[1:])
    for word in words:
        if word == "--" and (script := next(words, "-")) != "-":
            return PythonCommand(interpreter, "", script, list(words))
        if not word.startswith("-"):
            return PythonCommand(interpreter, "", word, list(words))
        if word == "--check-hash-based-pycs":
            interpreter += word, next(words, "")
            continue
        rest = word[1:].lstrip(_PLAIN_OPTIONS)
        if plain := word[1:].removesuffix(rest):
            interpreter.append(f"-{plain}")
            if not rest:
                continue
        option = f"-{rest[:1]}"
        if option not in ("-c", "-m", "-W", "-X"):
            raise UsageError(
                f"--preload cannot stand in for {shlex.join([os.path.basename(argv[0]), word])}.",
                _REMEDY,
            )
        if (value := rest[1:] or next(words, None)) is None:
            break
        if option in ("-c", "-m"):
            return PythonCommand(interpreter, option, value, list(words))
        interpreter += option, value
    raise UsageError(f"--preload needs a program, and {shlex.join(argv)} names none.", _REMEDY)
