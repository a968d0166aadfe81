"""--wrap [RANKS:]COMMAND and --backtrace, for the command and the Python API alike."""

import re
import shlex
from collections.abc import Iterable

from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import JobSpec, portable
from pyrun.protocol.placement import MAX_RANKS
from pyrun.protocol.wraps import Wrap

_RANKS = re.compile(r"\s*(all|[\d,\s-]*):", re.ASCII)
_SPAN = re.compile(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", re.ASCII)
_OF_A_SHELL = re.compile(r"\d?[<>]+&?\d?|[|&;]+")
_EXAMPLE = "Write it as in: --wrap '0,4-7:valgrind --log-file=memcheck.{rank}'"


def with_wraps(spec: JobSpec, texts: Iterable[str], backtrace: bool) -> JobSpec:
    wraps = list(map(_read, texts))
    if spec.asks_to_preload and (wraps or backtrace):
        flag = "--wrap" if wraps else "--backtrace"
        raise UsageError(
            f"{flag} needs each rank to start as a program, but --preload forks them.",
            "Leave out --preload for this run.",
        )
    counts = [app.count for app in spec.placement.apps]
    if all(counts):
        for wrap in wraps:
            wrap.check(sum(filter(None, counts)))
    apps = [app.replace(wraps=wraps) for app in spec.apps]
    return spec.replace(apps=apps, backtrace=backtrace)


def describe_wrap(wrap: Wrap) -> str:
    """For a dry run."""
    spans = ",".join(f"{low}-{high}" if high > low else str(low) for low, high in wrap.ranks)
    return f"Around {f'rank {spans}' if spans else 'each rank'}: {shlex.join(wrap.argv)}"


def _read(text: str) -> Wrap:
    chosen = _RANKS.match(text)
    try:
        words = shlex.split(text[chosen.end() :] if chosen else text)
    except ValueError:
        raise UsageError(f"--wrap {text!r} has a quote that is not closed.", _EXAMPLE) from None
    if not words or not words[0] or "\0" in text:
        raise UsageError(f"--wrap {text!r} names no command.", _EXAMPLE)
    bare = (word for word in words if f" {word} " in f" {text} " and _OF_A_SHELL.fullmatch(word))
    if "'" not in text and '"' not in text and (operator := next(bare, None)):
        raise UsageError(
            f"--wrap runs its command without a shell, so {operator} would be an argument.",
            f"Use the tool's own option for its output, or: sh -c '\"$@\" {operator} ...' sh",
        )
    items = chosen[1].split(",") if chosen and chosen[1] != "all" else []
    return Wrap(list(map(portable, words)), [_span(item, text) for item in items])


def _span(item: str, text: str) -> tuple[int, int]:
    if found := _SPAN.fullmatch(item):
        low, high = int(found[1]), int(found[2] or found[1])
        if low <= high <= MAX_RANKS:
            return low, high
    raise UsageError(f"--wrap {text!r} begins with no list of ranks that pyrun knows.", _EXAMPLE)
