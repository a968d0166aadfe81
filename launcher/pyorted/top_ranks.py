"""`pyorted top --ranks`: the figures of --summary, for the last few seconds."""

import operator
import textwrap
from typing import Any, NamedTuple

from pyrun.launcher.pyorted import documents
from pyrun.launcher.pyorted.display import cell, size, table
from pyrun.protocol.status import NodeUsage, RankUsage
from pyrun.protocol.usage import RankFigures, Times

History = list[list[NodeUsage]]  # The oldest measurement first.
_WINDOW = 10.0  # Seconds. In a shorter one, ranks would stand out by chance.


class Rank(NamedTuple):
    host: str
    usage: RankUsage
    lately: RankFigures | None  # None until it has been measured twice, and after its exit.


def remember(history: History | None, nodes: list[NodeUsage]) -> History:
    history = [*(history or ()), nodes]
    clocks = {node.name: node.clock for node in nodes}
    while len(history) > 2 and all(
        clocks.get(node.name, node.clock + _WINDOW) - node.clock >= _WINDOW for node in history[1]
    ):
        del history[0]
    return history


def _jobs(history: History) -> dict[int, list[Rank]]:
    *earlier, latest = history
    first: dict[tuple[int, int, int | None], RankFigures] = {}
    for node in (node for nodes in earlier for node in nodes):
        for part in node.parts:
            for rank in part.ranks:
                if rank.figures and rank.figures.times:
                    first.setdefault((part.job, rank.rank, rank.pid), rank.figures)
    jobs: dict[int, list[Rank]] = {}
    for node in latest:
        for part in node.parts:
            for rank in part.ranks:
                lately = _since(first.get((part.job, rank.rank, rank.pid)), rank)
                jobs.setdefault(part.job, []).append(Rank(node.name, rank, lately))
    return {job: sorted(jobs[job], key=lambda rank: rank.usage.rank) for job in sorted(jobs)}


def _since(before: RankFigures | None, rank: RankUsage) -> RankFigures | None:
    now = rank.figures
    if not (before and before.times and now and now.times) or rank.state == "exited":
        return None
    if now.times.total <= before.times.total:  # Its node has no new sample.
        return None
    spent = (
        max(each, 0) for each in map(operator.sub, now.times._values(), before.times._values())
    )
    return now.replace(
        cpu=max(now.cpu - before.cpu, 0), peak_memory=now.memory, times=Times(*spent)
    )


def _cpu_percent(lately: RankFigures | None) -> int | None:
    return round(100 * lately.cpu / lately.times.total) if lately and lately.times else None


def _measured(ranks: list[Rank]) -> tuple[list[RankFigures], dict[int, str]]:
    return [each.lately for each in ranks if each.lately], {r.usage.rank: r.host for r in ranks}


def draw(history: History, width: int | None) -> tuple[list[tuple[str, str]], list[str]]:
    """The findings, each line with its style; and the table, with their ranks first."""
    from pyrun.launcher.display.outliers import LABELS, find_outliers, shares_of
    from pyrun.launcher.display.summary import blind_warnings

    findings, rows, jobs = [], [], _jobs(history)
    for job, ranks in jobs.items():
        outliers = find_outliers(*_measured(ranks))
        findings += [
            f"{LABELS[each.kind]}: {f'in job {job}, ' * (len(jobs) > 1)}{each.text}"
            for each in outliers
        ]
        odd = {rank for each in outliers for rank in each.ranks}
        for host, usage, lately in ranks:
            shares = shares_of(lately) if lately else None
            percents: list[int | None] = [round(100 * each) for each in shares or ()]
            percents = percents or [None] * 4
            if not (lately and lately.mpi_period):
                percents[1] = None
            held = usage.figures.memory if usage.figures else usage.memory
            used = _cpu_percent(lately), size(held) if held else None
            row = [job, usage.rank, host, usage.state, *used, *percents]
            rows.append((usage.rank not in odd, row))
    blind = {node.name: part.blind for node in history[-1] for part in node.parts if part.blind}
    findings += [f"Warning: {text}" for text in blind_warnings(blind)]
    lines = [
        line
        for text in map(cell, findings)
        for line in (textwrap.wrap(text, width, subsequent_indent="  ") if width else [text])
    ]
    heads = "JOB RANK HOST STATE CPU% MEMORY WORK% MPI% NOCPU% SLEEP%"
    right = {*heads.split()} - {"HOST", "STATE"}
    ordered = (row for _, row in sorted(rows, key=lambda each: each[0]))
    return [(line, "bold") for line in lines], table(
        heads, ordered, right=right, elastic=["HOST"], width=width
    )


def document(history: History, job: int) -> dict[str, Any]:
    """The keys that --ranks adds to a job in --json."""
    from pyrun.launcher.display.outliers import find_outliers
    from pyrun.launcher.display.summary import outliers_document, times_document

    ranks = _jobs(history).get(job, [])
    return {
        "ranks": [
            documents.rank(host, usage)
            | {"cpu_percent": _cpu_percent(lately)}
            | times_document(lately)
            for host, usage, lately in ranks
        ],
        "outliers": list(map(outliers_document, find_outliers(*_measured(ranks)))),
    }
