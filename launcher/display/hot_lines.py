"""The lines in which the ranks of a profile spent the most time, and how unevenly."""

import linecache
import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache

from pyrun.launcher.display.outliers import median, seconds
from pyrun.launcher.display.page import Page
from pyrun.launcher.display.summary import aligned
from pyrun.protocol.phrases import name_ranks

Frame = tuple[str, str, int]  # Function, file and line.
Stacks = Counter[tuple[Frame, ...]]  # Seconds, by stack. The outermost frame is first.

_MOST_LINES, _MOST_UNEVEN = 6, 2
_WORTH_SHOWING = 0.02  # Of the mean rank's time, for the rank that has the most.
_UNEVEN, _UNEVEN_SHARE, _UNEVEN_SECONDS = 1.3, 0.1, 0.4  # A factor, and two least differences.
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[^/]*/|/orted/inside/|^<frozen |^$")
_WAITING = re.compile(r"(?i)(barrier|all_?reduce|all_?gather\w*|all_?to_?all\w*|\.bcast)\(")
# Where helpers rest. A main thread that waits there does hold its rank up.
_RESTING = re.compile(
    r"/(threading|selectors|queue|socket|socketserver|subprocess|concurrent/futures/thread"
    r"|multiprocessing/(connection|queues|synchronize|popen_fork|resource_tracker))\.py$"
)


@cache
def _is_users(file: str) -> bool:
    return not _LIBRARY.search(file)


def line_of(stack: tuple[Frame, ...]) -> Frame:
    """The innermost of the user's own code, which answers for the libraries that it calls."""
    own = [frame for frame in stack if _is_users(frame[1])] or [stack[-1]]
    # A comprehension or a lambda has a frame of its own, on the line of the function around it.
    return next(frame for frame in own if frame[1:] == own[-1][1:])


def write_hot_lines(page: Page, main: Mapping[int, Stacks], others: Mapping[int, Stacks]) -> None:
    """Both go by rank."""
    lines: dict[Frame, dict[int, float]] = {}
    for rank in (ranks := sorted(main)):
        busy = (each for each in others[rank].items() if not _RESTING.search(each[0][-1][1]))
        for stack, spent in (*main[rank].items(), *busy):
            by_rank = lines.setdefault(line_of(stack), {})
            by_rank[rank] = by_rank.get(rank, 0) + spent
    usual = sum(stacks.total() for stacks in main.values()) / len(ranks)
    # By the rank with the most: what one of many does is lost in a mean.
    hottest = sorted(lines, key=lambda line: -max(lines[line].values()))[:_MOST_LINES]
    hottest = [line for line in hottest if max(lines[line].values()) >= _WORTH_SHOWING * usual]
    times = {line: {rank: lines[line].get(rank, 0.0) for rank in ranks} for line in hottest}

    def extreme(by_rank: dict[int, float], rank: int) -> str:
        return f"{seconds(by_rank[rank])} (rank {rank})"

    rows = [["", "MEDIAN", "LEAST", "MOST"] if len(ranks) > 1 else ["", "TIME"]]
    for by_rank in times.values():
        least, most = (pick(by_rank, key=by_rank.__getitem__) for pick in (min, max))
        cells = ["", seconds(median(by_rank.values()))]
        rows.append([*cells, extreme(by_rank, least), extreme(by_rank, most)][: len(rows[0])])
    heads, *figures = aligned(rows)
    page.line(f"{heads}  LINE", style="heading")
    for line, row in zip(hottest, figures, strict=True):
        page.line(f"{row}  {_place(line)}")
        if source := _source(line):
            page.line(source, len(row) + 4, "faint")
    if findings := [text for line in hottest if (text := _unevenness(line, times[line], usual))]:
        page.blank()
    for text in findings[:_MOST_UNEVEN]:
        page.item("  Uneven:", "strong", 11, text)


def _unevenness(line: Frame, by_rank: dict[int, float], whole: float) -> str:
    """Where ranks wait for each other, the slow ones are those that spend the least time."""
    gap = max(_UNEVEN_SHARE * whole, _UNEVEN_SECONDS)
    low, high = median(by_rank.values()), -median(-each for each in by_rank.values())
    more = {r: t for r, t in by_rank.items() if t > max(low * _UNEVEN, low + gap)}
    less = {r: t for r, t in by_rank.items() if t < min(high / _UNEVEN, high - gap)}
    waits = bool(less and _WAITING.search(_source(line)))
    if not (odd := less if waits or not more else more):
        return ""
    usual = median(spent for rank, spent in by_rank.items() if rank not in odd)
    furthest = max(odd, key=lambda rank: abs(odd[rank] - usual))
    amount = f"{'only ' * (odd is less)}{seconds(odd[furthest])}"
    if len(odd) > 1:
        amount = f"{'as little as' if odd is less else 'up to'} {seconds(odd[furthest])}"
        amount += f" (rank {furthest})"
    amount += f" at {_place(line)}"
    hint = f" The others seem to wait there for {'them' if len(odd) > 1 else 'it'}." * waits
    return f"{name_ranks(odd)} spent {amount}, the rest about {seconds(usual)}.{hint}"


def _place(line: Frame) -> str:
    function, file, number = line
    return f"{os.path.basename(file)}:{number} in {function}" if file else function


def _source(line: Frame) -> str:
    """If this host has the file too."""
    _, file, number = line
    return linecache.getline(file, number).strip() if os.path.isfile(file) else ""
