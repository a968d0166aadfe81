"""Saying why a job failed: the cause with its last words, what followed, and whom we stopped.

However many ranks the job has, the report fits a screen, unless a traceback alone is longer.
"""

import re
import signal
from collections.abc import Callable, Iterator

from pyrun.launcher.display.messages import STDERR, painted, printable, wrapped, write_text
from pyrun.protocol.phrases import deed, headline, name_hosts, ranks_on, signal_name
from pyrun.protocol.report import Failure, JobResult, RankExit

_TAIL_LINES = 6
_LONGEST_LINE = 500
_LATER_FAILURES = 3
_SCREENFUL = 22  # Lines. After more, the headline has scrolled away and is said again.
_INDENT = "  "
_GUTTER = _INDENT + "| "
# Colours and cursor movements (CSI), and titles and links (OSC). Any other is shown escaped.
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


def show_failure(result: JobResult, grace: float) -> None:
    if result.stacks:
        from pyrun.launcher.display.stack_report import show_stacks

        show_stacks(result)
    cause, *later = result.failures
    title = headline(cause, result.job)
    first = f"pyrun: {title}." if title else f"pyrun: {cause.detail}"
    lines = [painted(line, "alarm", STDERR) for line in _prose(first, "")]
    for text in cause.detail if title else "", cause.remedy:
        lines += _prose(text)
    if not (cause.reason and cause.kind == "abort"):  # Else that is only MPI's banner.
        lines += _quoted(_tail(cause))
    lines += _reason(cause, result.job)
    lines += _crash(result)
    for text in (*_alike(result), *_later(result, later), *_stopped(result, grace)):
        lines += _prose(text)
    if len(lines) > _SCREENFUL and title:
        again = _prose(f"pyrun: The cause, as above: {title}.", "")
        lines += [painted(line, "alarm", STDERR) for line in again]
    write_text("".join(f"{line}\n" for line in lines))


def _reason(cause: Failure, job: int) -> list[str]:
    if not (reason := cause.reason):
        return []
    intro = f"Its {reason.stream} ended with:"
    if reason.rank != cause.ranks[0]:
        who = ranks_on([reason.rank], [reason.host], reason.job, job)
        intro = f"At that time, {who} wrote to {reason.stream}:"
    return _prose(intro) + _quoted(_lines_of(reason.text.encode()))


def _crash(result: JobResult) -> list[str]:
    cause = result.failures[0]
    if not (crash := cause.crash):
        return []
    from pyrun.launcher.display.page import Page
    from pyrun.launcher.display.stack_report import write_frames

    page = Page(STDERR)
    if crash.frames:
        what = "Its stack"
        if crash.signal and crash.signal != cause.signal:
            what = f"The stack at its {signal_name(crash.signal)}"
        page.text(f"{what} (most recent call last):", 2)
        write_frames(page, crash.frames)
    if crash.core:
        page.text(f"Its core file is {crash.core}", 2, hang=2)
    if crash.note:
        page.text(crash.note, 2, hang=2)
    return str(page).splitlines()


def _alike(result: JobResult) -> Iterator[str]:
    cause = result.failures[0]
    if len(cause.ranks) > 1 and cause.kind != "node":
        who = ranks_on(cause.ranks, cause.hosts, cause.job, result.job)
        yield f"In all, {who} failed in this way."


def _later(result: JobResult, failures: list[Failure]) -> Iterator[str]:
    """The failures after the cause, which are often its effects, in a line or two each."""
    for failure in failures[:_LATER_FAILURES]:
        what = headline(failure, result.job).replace("The", "the", 1)
        if len(failure.ranks) > 1 and failure.kind != "node":
            who = ranks_on(failure.ranks, failure.hosts, failure.job, result.job)
            what = f"{who} {deed(failure, plural=True)}"
        words = failure.detail or next(reversed(_tail(failure)), "").strip()
        words = "" if failure.crash and failure.crash.where else words
        text = ": ".join(filter(None, (what, _clipped(words, 120)))) + "." * (not words)
        text = text if what else text.replace("The", "the", 1)
        yield f"{_duration(failure.time - result.failures[0].time)} later, {text}"
    shown = result.failures[: 1 + _LATER_FAILURES]
    named = {(each.job, rank) for each in shown for rank in each.ranks}
    rest = _whom(
        result,
        lambda job, done: (
            bool(done.returncode) and not done.stopped and (job, done.rank) not in named
        ),
    )
    if rest:
        yield f"Later still, {rest} failed too."


def _stopped(result: JobResult, grace: float) -> Iterator[str]:
    stopped = _whom(result, lambda _, done: done.stopped and done.returncode != -signal.SIGKILL)
    killed = _whom(result, lambda _, done: done.stopped and done.returncode == -signal.SIGKILL)
    cause = result.failures[0]
    asked_for = cause.signal if cause.kind == "interrupt" else 0
    if stopped and not asked_for:
        yield f"pyrun then stopped {stopped}."
    if any((each.kind, each.signal) == ("interrupt", signal.SIGKILL) for each in result.failures):
        if killed and asked_for != signal.SIGKILL:
            yield f"pyrun then killed {killed}."
    elif killed:
        yield f"pyrun had to kill {killed} with SIGKILL: --grace gave {grace:g} s to end."


def _whom(result: JobResult, chosen: Callable[[int, RankExit], bool]) -> str:
    """Names the ranks that are chosen by their job and exit: the job's own, then those spawned."""
    jobs: dict[int, dict[int, str]] = {result.job: {}}
    for node in result.exits:
        for done in node.exits():
            if chosen(node.job, done):
                jobs.setdefault(node.job, {})[done.rank] = node.host
    names = []
    if len(jobs) > 2:
        spawned = [host for job in list(jobs)[1:] for host in jobs.pop(job).values()]
        names.append(f"{len(spawned)} ranks of spawned jobs on {name_hosts(spawned)}")
    names[:0] = (ranks_on(own, own.values(), job, result.job) for job, own in jobs.items() if own)
    return ", and ".join(names)


def _tail(failure: Failure) -> list[str]:
    """The last lines of the first rank's stderr, from the start of a traceback that ends them."""
    lines = _lines_of(failure.crash.words if failure.crash else failure.tail)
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


def _prose(text: str, indent: str = _INDENT) -> list[str]:
    """On a terminal, broken between words. In a log a sentence stays on one line, for grep."""
    paragraphs = printable(text).splitlines()
    return [line for each in paragraphs for line in wrapped(each, STDERR, indent, indent + _INDENT)]


def _quoted(lines: list[str]) -> list[str]:
    """Indented lines are code, or paths that somebody will copy: they stay whole."""
    return [
        piece
        for line in lines
        for piece in (
            [_GUTTER + line] if line[:1] in " \t" else wrapped(line, STDERR, _GUTTER, _GUTTER)
        )
    ]


def _duration(seconds: float) -> str:
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
