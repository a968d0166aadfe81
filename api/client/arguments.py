"""Checks of what programs pass to a call. A daemon hangs up on a record with a wrong field."""

import operator
import os
from typing import Any

from pyrun.protocol.errors import UsageError


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"The {what} must be a string, not {value!r:.80}.")
    try:
        value.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise UsageError(f"The {what} holds half a surrogate pair: {value!a:.80}.") from None
    return value


def path(what: str, value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else text(what, value)


def integer(what: str, value: Any, least: int = -(1 << 63), most: int = (1 << 63) - 1) -> int:
    try:
        number = int(operator.index(value))
    except TypeError:
        raise UsageError(f"The {what} must be an integer, not {value!r:.80}.") from None
    if not least <= number <= most:
        raise UsageError(f"The {what} must be from {least} to {most}, not {number}.")
    return number


def one_of(what: str, value: object, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise UsageError(f"There is no {what} {value!r:.80}.", f"Use one of: {', '.join(choices)}.")
    return value


def several(what: str, values: Any) -> list[Any]:
    try:
        each = iter(values)
    except TypeError:
        raise UsageError(f"The {what} must be a list, not {values!r:.80}.") from None
    return list(each)


def command_words(command: object) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        raise UsageError(
            f"The command must be a list of words, not {command!r:.80}.",
            'Write it as ["./solver", "in.dat"], or as ["sh", "-c", line] for a shell.',
        )
    return [path("command's word", word) for word in several("command", command)]
