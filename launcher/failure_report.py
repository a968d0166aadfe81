"""Saying why a job failed: the cause with its last words, what followed, and whom we stopped.

However many ranks the job has, the report fits a screen, unless a traceback alone is longer.
"""

import os
import re
import signal
import textwrap
from collections.abc import Iterator

from pyrun.launcher.messages import STDERR, painted, printable, write_text
from pyrun.protocol.phrases import deed, headline, name_hosts, name_ranks
from pyrun.protocol.report import Failure, JobResult

_TAIL_LINES = 6
_LONGEST_LINE = 500
_LATER_FAILURES = 3
_NARROWEST = 20  # Columns. A terminal that nobody has sized claims to have none.
_SCREENFUL = 22  # Lines. After more, the headline has scrolled away and is said again.
_INDENT = "  "
_GUTTER = _INDENT + "| "
# Colours and cursor movements (CSI), and titles and links (OSC). Any other is shown escaped.
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


def show_failure(result: JobResult) -> None:
    cause, *later = result.failures
    title = headline(cause, result.job)
    first = f"pyrun: {title}." if title else f"pyrun: {cause.detail}"
    lines = [painted(line, "alarm", STDERR) for line in _wrapped(first, "")]
    for text in cause.detail if title else "", cause.remedy:
        lines += _wrapped(text)
    lines += _quoted(_tail(cause))
    for text in (*_alike(cause), *_later(result, later), *_stopped(result)):
        lines += _wrapped(text)
    if len(lines) > _SCREENFUL and title:
        again = _wrapped(f"pyrun: The cause, as above: {title}.", "")
        lines += [painted(line, "alarm", STDERR) for line in again]
    write_text("".join(f"{line}\n" for line in lines))


def _alike(cause: Failure) -> Iterator[str]:
    if len(cause.ranks) > 1 and cause.kind != "node":
        yield f"In all, {name_ranks(cause.ranks)} on {name_hosts(cause.hosts)} failed in this way."


def _later(result: JobResult, failures: list[Failure]) -> Iterator[str]:
    """The failures after the cause, which are often its effects, in a line or two each."""
    for failure in failures[:_LATER_FAILURES]:
        what = headline(failure, result.job).replace("The", "the", 1)
        if len(failure.ranks) > 1 and failure.kind != "node":
            job = f" of spawned job {failure.job}" * (failure.job != result.job)
            who = f"{name_ranks(failure.ranks)}{job} on {name_hosts(failure.hosts)}"
            what = f"{who} {deed(failure, plural=True)}"
        words = failure.detail or next(reversed(_lines_of(failure.tail)), "").strip()
        text = ": ".join(filter(None, (what, _clipped(words, 120)))) + "." * (not words)
        yield f"{_duration(failure.time - result.failures[0].time)} later, {text}"
    shown = result.failures[: 1 + _LATER_FAILURES]
    named = {rank for each in shown if each.job == result.job for rank in each.ranks}
    rest = {
        done.rank: node.host
        for node in result.exits
        for done in node.exits()
        if node.job == result.job and done.returncode and not done.stopped
        if done.rank not in named
    }
    if rest:
        yield f"Later still, {_ranks_on(rest)} failed too."


def _stopped(result: JobResult) -> Iterator[str]:
    stopped: dict[int, str] = {}
    killed: dict[int, str] = {}
    for node in result.exits:
        for done in node.exits():
            if done.stopped and node.job == result.job:
                (killed if done.returncode == -signal.SIGKILL else stopped)[done.rank] = node.host
    cause = result.failures[0]
    asked_for = cause.signal if cause.kind == "interrupt" else 0
    if stopped and not asked_for:
        yield f"pyrun then stopped {_ranks_on(stopped)}."
    if killed and asked_for != signal.SIGKILL:
        yield f"pyrun had to kill {_ranks_on(killed)} with SIGKILL."


def _ranks_on(hosts_by_rank: dict[int, str]) -> str:
    return f"{name_ranks(hosts_by_rank)} on {name_hosts(hosts_by_rank.values())}"


def _tail(failure: Failure) -> list[str]:
    """The last lines of the first rank's stderr, from the start of a traceback that ends them."""
    lines = _lines_of(failure.tail)
    if failure.kind == "exception":
        return lines
    start = max(len(lines) - _TAIL_LINES, 0)
    if any('  File "' in line for line in lines[-2 * _TAIL_LINES :]):
        for index in reversed(range(len(lines))):
            if _TRACEBACK in lines[index]:
                start = min(start, index)
                before = "".join(lines[max(index - 2, 0) : index])
                if not any(link in before for link in _CHAINED):
                    break
    return lines[start:]


def _lines_of(tail: bytes) -> list[str]:
    """As a terminal would have shown them: of a progress bar, only its last state."""
    text = _CONTROL_SEQUENCE.sub("", tail.decode(errors="replace")).rstrip()
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n") if text)
    return [printable(_clipped(line, _LONGEST_LINE)) for line in lines]


def _clipped(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def _wrapped(text: str, indent: str = _INDENT) -> list[str]:
    """On a terminal, broken between words. In a log a sentence stays on one line, for grep."""
    paragraphs = printable(text).splitlines()
    return [line for each in paragraphs for line in _fitted(each, indent, indent + _INDENT)]


def _quoted(lines: list[str]) -> list[str]:
    """Indented lines are code, or paths that somebody will copy: they stay whole."""
    return [
        piece
        for line in lines
        for piece in ([_GUTTER + line] if line[:1] in " \t" else _fitted(line, _GUTTER, _GUTTER))
    ]


def _fitted(line: str, first: str, rest: str) -> list[str]:
    """`first` and `rest` begin the lines."""
    try:
        width = os.get_terminal_size(STDERR).columns
    except OSError:
        width = 0
    if width < _NARROWEST:
        return [first + line]
    wrapper = textwrap.TextWrapper(
        width, first, rest, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(line)


def _duration(seconds: float) -> str:
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
