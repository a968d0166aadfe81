"""Showing where a job's ranks are: the crowd first, and the odd ones last, next to the prompt."""

import os
import re
from collections.abc import Iterator, Sequence

from pyrun.launcher.display.messages import STDERR, write_text
from pyrun.launcher.display.page import Page
from pyrun.protocol.phrases import counted, name_hosts, ranks_on
from pyrun.protocol.report import JobResult
from pyrun.protocol.stacks import Frame, StackGroup, Stacks, Wait

_FEW = 5  # Groups. Of more, only the largest and the oddest are shown in full,
_ODDEST = 2
_IN_BRIEF = 8  # this many by their innermost call, and the rest are counted.
_DEPTH = 8
_THREADS = 3
_PLACES = {"a barrier": "the barrier", "an MPI barrier": "the barrier of MPI_Init or MPI_Finalize"}
_LIBRARY_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3[.\w]*|usr/include)/")


def show_stacks(result: JobResult) -> None:
    """Those that were taken before a time limit ended the job."""
    for stacks in result.stacks:
        assert isinstance(stacks, Stacks)
        page = Page(STDERR)
        whose = "the ranks" if stacks.job == result.job else f"the ranks of job {stacks.job}"
        page.text(f"pyrun: Where {whose} were (most recent call last):", style="strong")
        write_stacks(page, stacks, "--report FILE")
        write_text(f"{page}\n")


def write_stacks(page: Page, stacks: Stacks, for_all: str) -> None:
    """`for_all` is the option that gives what is left out here."""
    awaited = {rank for wait in stacks.waits if wait.exact for rank in wait.absent}
    groups = sorted(stacks.groups, key=lambda group: awaited.issuperset(group.ranks))
    cut = 1 if len(groups) <= _FEW else -_ODDEST
    middle, odd = groups[1:cut], groups[cut:]
    if groups:
        _write_group(page, groups[0], [])
    if middle:
        page.blank()
        for group in middle[:_IN_BRIEF]:
            place = _place(group.frames[-1]) if group.frames else ", ".join(group.states)
            page.text(f"{ranks_on(group.ranks, group.hosts)}: {place}", 2, hang=2)
        if rest := middle[_IN_BRIEF:]:
            ranks = counted(sum(len(group.ranks) for group in rest), "rank")
            page.text(f"And {ranks} in {counted(len(rest), 'other place')}: see {for_all}.", 2)
    for group in odd:
        _write_group(page, group, groups[0].frames)
    if stacks.waits or stacks.silent:
        page.blank()
    for wait in stacks.waits:
        page.text(_absence(wait), 2, style="warning")
    if stacks.silent:
        silence = f"No answer came from {name_hosts(stacks.silent)}: frozen, overloaded or cut off."
        page.text(silence, 2, style="warning")


def _write_group(page: Page, group: StackGroup, above: list[Frame]) -> None:
    several = len(group.ranks) > 1
    who = ranks_on(group.ranks, group.hosts)
    pid = f"pid {group.pid}" if group.pid and not several else ""
    facts = filter(None, (group.program, pid, " or ".join(group.states)))
    page.blank()
    page.text(f"{who}: {', '.join(facts)}", 2, hang=4, style="strong")
    write_frames(page, group.frames, above)
    of_whom = f" of rank {group.ranks[0]}" if several else ""
    for thread in group.threads[:_THREADS]:
        own = [frame for frame in thread if not _LIBRARY_FOLDER.match(frame.file)]
        page.line(f"Another thread{of_whom}: {_place((own or thread)[-1])}", 4, "faint")
    if (more := len(group.threads) - _THREADS) > 0:
        page.line(f"And threads in {counted(more, 'other place')}", 4, "faint")
    if group.note:
        page.text(group.note, 4)


def write_frames(page: Page, frames: Sequence[Frame], above: Sequence[Frame] = ()) -> None:
    """`above` is a stack that has been shown, whose calls need not be repeated."""
    for line, indent, style in _frame_lines(frames, above):
        page.line(line, indent, style, keep_end=indent == 4)


def _frame_lines(frames: Sequence[Frame], above: Sequence[Frame]) -> Iterator[tuple[str, int, str]]:
    """The innermost calls, and of the outer ones always the last that is the user's own."""
    same = [_place(ours) == _place(theirs) for ours, theirs in zip(frames, above, strict=False)]
    shared = [*same, False].index(False)
    start = min(shared, len(frames) - 1) if shared > 2 else 0
    if start:
        yield f"({counted(start, 'call')} as in the first stack)", 4, "faint"
    own = [at for at, frame in enumerate(frames) if frame.source and _is_users(frame)]
    own = own or [at for at, frame in enumerate(frames) if frame.line and _is_users(frame)]
    shown = {*own[-_DEPTH // 2 :], *range(len(frames))[-_DEPTH // 2 :]}
    if len(frames) - start <= _DEPTH:
        shown = set(range(len(frames)))
    for at in sorted(shown.intersection(range(start, len(frames)))):
        if at > start:
            yield f"({counted(at - start, 'call')} left out)", 4, "faint"
        start, frame = at + 1, frames[at]
        yield _place(frame), 4, ""
        if frame.source and _is_users(frame):
            yield frame.source, 6, "heading"


def _is_users(frame: Frame) -> bool:
    return not _LIBRARY_FOLDER.match(frame.file)


def _place(frame: Frame) -> str:
    if not frame.line:
        library = os.path.basename(frame.file)
        return f"{frame.function} ({library})" if library else frame.function
    path = _LIBRARY_FOLDER.sub("", os.path.normpath(frame.file))
    try:
        path = path.removeprefix(os.getcwd() + "/")  # In /, as under --slurm-job, it stays whole.
    except OSError:
        pass  # Our directory has been removed.
    return f"{path}:{frame.line} in {frame.function}"


def _absence(wait: Wait) -> str:
    place, who = _PLACES.get(wait.place, wait.place), ranks_on(wait.absent, wait.hosts)
    if not wait.exact:
        return f"Not all of {who} have reached {place}, where others wait."
    verb = "have" if len(wait.absent) > 1 else "has"
    return f"{who[0].upper()}{who[1:]} {verb} not reached {place}, where others wait."
