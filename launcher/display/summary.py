"""--summary: what the ranks of a job used, on one screen. --report gets the same as JSON."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

from pyrun.launcher.display.messages import STDERR, terminal_width, write_text
from pyrun.launcher.display.outliers import (
    LABELS,
    Outliers,
    crowding_warnings,
    find_outliers,
    fold_alike,
    median,
    memory,
    seconds,
    shares_of,
)
from pyrun.launcher.display.page import Page
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.phrases import counted, name_hosts
from pyrun.protocol.report import JobResult
from pyrun.protocol.usage import NodeFigures, Point, RankFigures

_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = 40  # Of a plot.
_LEAST_SCALE = 0.5  # CPUs.
_FEWEST_POINTS = 4
_LONGEST_RANKS = 22
_MARGIN = 11


class Timeline(NamedTuple):
    """The whole job, in equal steps of time."""

    step: float
    working: list[float]  # CPUs.
    in_mpi: list[float]
    memory: list[int]
    largest: list[int]  # The memory of one rank.


class Usage:
    """Of one job, from its nodes' figures."""

    def __init__(self, job: int, nodes: dict[str, NodeFigures]) -> None:
        self.job, self.nodes = job, nodes
        self.hosts = {rank.rank: host for host, node in nodes.items() for rank in node.ranks}
        ranks = (rank for node in nodes.values() for rank in node.ranks)
        self.ranks = sorted(ranks, key=lambda rank: rank.rank)
        self.has_mpi = any(rank.mpi_period for rank in self.ranks)
        self.outliers = find_outliers(self.ranks, self.hosts)
        self.warnings = crowding_warnings(
            (host, crowding) for host, node in nodes.items() for crowding in node.crowdings
        )
        self.blind = blind_warnings({host: node.blind for host, node in nodes.items()})
        self.warnings += self.blind
        self.timeline = _timeline([node.points for node in nodes.values()])


def blind_warnings(reasons: dict[str, str]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for host, reason in reasons.items():
        hosts.setdefault(reason, []).append(host)
    return [
        f"on {name_hosts(names)}, spinning in MPI counts as work, for {reason}. "
        "`pyorted stack` shows which ranks are outside MPI."
        for reason, names in hosts.items()
        if reason
    ]


def usages_of(result: JobResult) -> list[Usage]:
    """The job's, and then those of the jobs that it spawned."""
    jobs: dict[int, dict[str, NodeFigures]] = {}
    for node in result.exits:
        if node.usage:
            jobs.setdefault(node.job, {})[node.host] = cast(NodeFigures, node.usage)
    return [Usage(job, nodes) for job, nodes in sorted(jobs.items())]


def _timeline(nodes: list[list[Point]]) -> Timeline:
    began, ended = min(each[0].time for each in nodes), max(each[-1].time for each in nodes)
    step = max(ended - began, 1e-3) / _COLUMNS
    edges = [began + step * column for column in range(_COLUMNS + 1)]
    line = Timeline(step, [0.0] * _COLUMNS, [0.0] * _COLUMNS, [0] * _COLUMNS, [0] * _COLUMNS)
    for points in nodes:
        times = [point.time for point in points]
        for column, (start, end) in enumerate(pairwise(edges)):
            # A point tells of the time since the one before it.
            first, last = max(bisect_right(times, start), 1), bisect_right(times, end) + 1
            spans = list(pairwise(points[first - 1 : last]))
            for before, point in spans:
                overlap = min(end, point.time) - max(start, before.time)
                share = max(overlap, 0) / max(point.time - before.time, 1e-6) / step
                in_mpi = point.in_mpi - before.in_mpi
                line.working[column] += max(point.cpu - before.cpu - in_mpi, 0) * share
                line.in_mpi[column] += in_mpi * share
            # The last point is taken when the ranks have gone.
            held = [point if point.memory else before for before, point in spans]
            line.memory[column] += max((point.memory for point in held), default=0)
            line.largest[column] = max([line.largest[column], *(point.largest for point in held)])
    return line


def show_summary(result: JobResult) -> None:
    page = Page(STDERR)
    for usage in usages_of(result):
        own = usage.job == result.job
        ranks = counted(len(usage.ranks), "rank") + f" of spawned job {usage.job}" * (not own)
        took, cpu = usage.timeline.step * _COLUMNS, sum(rank.cpu for rank in usage.ranks)
        page.text(
            f"pyrun: Summary of {ranks} on {name_hosts(usage.nodes)}: "
            f"{seconds(took)}, with {seconds(cpu)} of CPU time.",
            hang=2,
            style="strong",
        )
        heads, *rows = _table(usage)
        page.line(heads, 2, "heading")
        for row in rows:
            page.line(row, 2)
        if max(len(node.points) for node in usage.nodes.values()) >= _FEWEST_POINTS:
            page.blank()
            for row in _plots(usage):
                page.line(row, 2)
        page.blank()
        _write_findings(page, usage.outliers, usage.warnings)
        if own and (missing := result.size - len(usage.ranks)) > 0:
            page.text(
                f"There are no figures of {counted(missing, 'rank')}, lost or not started.", 2
            )
        elif len(usage.ranks) > 1 and not (usage.outliers or usage.blind):
            page.text("No rank stands out.", 2)
    write_text(str(page).rstrip("\n") + "\n" * bool(str(page)))


def _write_findings(page: Page, outliers: list[Outliers], warnings: list[str]) -> None:
    for each in outliers:
        page.item(f"  {LABELS[each.kind]}:", "strong", _MARGIN, each.text)
    for text in warnings:
        page.item("  Warning:", "warning", _MARGIN, text)


def _table(usage: Usage) -> list[str]:
    """A row has its ranks' medians; but the means of their shares, which then add up."""
    rows = [["RANKS", "CPU TIME", "PEAK MEMORY", "WORKING", "IN MPI", "NO CPU", "ASLEEP"]]
    for group in fold_alike(usage.ranks, usage.outliers):
        shares = list(filter(None, map(shares_of, group)))
        percents = [f"{sum(each) / len(each):.0%}" for each in zip(*shares, strict=True)]
        percents = percents or ["-"] * 4
        if not any(rank.mpi_period for rank in group):
            percents[1] = "-"
        cpu, peak = median(r.cpu for r in group), median(r.peak_memory for r in group)
        rows.append([folded([rank.rank for rank in group]), seconds(cpu), memory(peak), *percents])
    return aligned([row if usage.has_mpi else row[:4] + row[5:] for row in rows])


def folded(ranks: list[int]) -> str:
    """For a narrow column."""
    if len(text := fold_numbers(sorted(ranks))) <= _LONGEST_RANKS:
        return text
    end = f",... ({len(ranks)})"
    return text[: _LONGEST_RANKS - len(end) + 1].rpartition(",")[0] + end


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _plots(usage: Usage) -> Iterator[str]:
    line = usage.timeline
    every = 1 if not 0 < terminal_width(STDERR) < 72 else 2

    def plot(name: str, values: Sequence[float], top: float, words: Callable[[float], str]) -> str:
        levels = (round(value / (top or 1) * (len(_BARS) - 1)) for value in values[::every])
        return f"{name:<12} {''.join(_BARS[level] for level in levels)} up to {words(max(values))}"

    def cpus(count: float) -> str:
        return f"{count:,.{int(count < 100)}f} CPUs"

    # One scale, so that the two can be compared, and one on which an idle job looks idle.
    top = max(*line.working, *line.in_mpi, _LEAST_SCALE)
    yield plot("Working", line.working, top, cpus)
    if usage.has_mpi:
        yield plot("In MPI", line.in_mpi, top, cpus)
    yield plot("Memory", line.memory, max(line.memory), memory)
    if any(each.kind == "memory" for each in usage.outliers):
        yield plot("Largest rank", line.largest, max(line.largest), memory)


def usage_documents(result: JobResult) -> list[dict[str, Any]]:
    """For --report. Programs rely on these keys: only add to them."""
    return [
        {
            "job": usage.job,
            "ranks": [_rank_document(rank, usage.hosts[rank.rank]) for rank in usage.ranks],
            "outliers": list(map(outliers_document, usage.outliers)),
            "warnings": usage.warnings,
            "timeline": {
                "step": round(usage.timeline.step, 6),
                "working": [round(cpus, 3) for cpus in usage.timeline.working],
                "in_mpi": [round(cpus, 3) for cpus in usage.timeline.in_mpi],
                "memory": usage.timeline.memory,
                "largest": usage.timeline.largest,
            },
            "sampling_cpu": round(sum(node.cost for node in usage.nodes.values()), 4),
        }
        for usage in usages_of(result)
    ]


def outliers_document(outliers: Outliers) -> dict[str, Any]:
    return {"kind": outliers.kind, "ranks": outliers.ranks, "text": outliers.text}


def _rank_document(rank: RankFigures, host: str) -> dict[str, Any]:
    known = {"rank": rank.rank, "host": host, "cpu": round(rank.cpu, 3)}
    return known | {"peak_memory": rank.peak_memory} | times_document(rank)


def times_document(rank: RankFigures | None) -> dict[str, float | None]:
    """Seconds; None where they are not known."""
    if not rank or not (times := rank.times):
        return dict.fromkeys(["working", "in_mpi", "no_cpu", "asleep"])
    return {
        "working": round(times.working, 3),
        "in_mpi": round(times.in_mpi, 3) if rank.mpi_period else None,
        "no_cpu": round(times.no_cpu, 3),
        "asleep": round(times.asleep, 3),
    }
