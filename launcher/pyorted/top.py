"""`pyorted top`: a live view of a universe's nodes, its queue, and what each job or rank uses."""

import os
import select
import signal
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import click

from pyrun.launcher.pyorted import documents, top_ranks, universes
from pyrun.launcher.pyorted.display import (
    cell,
    clip,
    duration,
    json_option,
    screen_width,
    show,
    show_json,
    size,
    table,
)
from pyrun.launcher.pyorted.jobs import age, title
from pyrun.protocol import status
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, UsageError

_FIRST_INTERVAL = 0.5  # CPU use is the difference of two measurements.
_FIRST_FOR_RANKS = 2.0  # Time in MPI takes some samples.
_QUEUE_SHOWN = 100
_QUIT, _SUSPEND = b"qQ\x03\x04\x1c", b"\x1a"
_STDIN = 0


class View(NamedTuple):
    """CPU use is in percent of one CPU. A node that has not answered has no usage."""

    status: status.Status
    jobs: status.Jobs
    usage: dict[str, status.NodeUsage]
    node_cpu: dict[str, float]
    job_cpu: dict[int, float]
    job_memory: dict[int, int]
    ranks: top_ranks.History | None  # With --ranks.


def look(head: Channel, before: View | None, watch: float = 0.0) -> View:
    """With `watch`, also at each rank, which the nodes go on sampling for that many seconds."""
    state = universes.ask(head, status.GetStatus())
    jobs = universes.ask(head, status.ListJobs(_QUEUE_SHOWN))
    nodes = universes.ask(head, status.MeasureNodes(True, bool(watch), watch)).nodes
    ranks = top_ranks.remember(before.ranks if before else None, nodes) if watch else None
    view = View(state, jobs, {node.name: node for node in nodes}, {}, {}, Counter(), ranks)
    for node in nodes:
        earlier = before.usage.get(node.name) if before else None
        spent = {part.job: part.cpu for part in earlier.parts} if earlier else {}
        view.node_cpu[node.name] = 0.0
        for part in node.parts:
            view.job_memory[part.job] += part.memory
            if earlier and part.job in spent and node.clock > earlier.clock:
                percent = 100 * max(part.cpu - spent[part.job], 0) / (node.clock - earlier.clock)
                view.job_cpu[part.job] = view.job_cpu.get(part.job, 0) + percent
                view.node_cpu[node.name] += percent
    return view


@click.command()
@universes.universe_argument
@click.option(
    "-d", "--interval", metavar="SECONDS", default=2.0, help="Time between updates (default: 2)."
)
@click.option(
    "-r",
    "--ranks",
    "by_rank",
    is_flag=True,
    help="Show each rank's CPU, memory and waiting, with those that stand out first.",
)
@click.option("--once", is_flag=True, help="Print one view and exit, as when piped.")
@json_option
def top(universe: str | None, interval: float, by_rank: bool, once: bool, as_json: bool) -> None:
    """Watch the nodes, the queue, and each job's CPU and memory. Press q to leave."""
    if not 0.1 <= interval <= 3600:
        raise UsageError(f"--interval cannot be {interval:g}.", "Give 0.1 to 3600 seconds.")
    watch = (interval + universes.ANSWER_TIMEOUT) * by_rank
    with universes.connect(universe) as head:
        view = look(head, None, watch)
        live = os.isatty(_STDIN) and screen_width() and os.environ.get("TERM", "dumb") != "dumb"
        if live and not (once or as_json):
            _watch(head, view, interval, watch)
            return
        time.sleep(max(interval, _FIRST_FOR_RANKS) if by_rank else _FIRST_INTERVAL)
        view = look(head, view, watch)
    if as_json:
        show_json(_document(view))
    else:
        show(*(text for text, _ in draw(view, screen_width(), None)))


def _document(view: View) -> dict[str, Any]:
    def node(each: status.NodeStatus) -> dict[str, Any]:
        usage = view.usage.get(each.name)
        measured = {
            "load": usage and usage.load,
            "memory": usage and usage.memory,
            "memory_available": usage and usage.memory_available,
        }
        cpu = _rounded(view.node_cpu.get(each.name))
        return {**documents.node(each), "cpu_percent": cpu, **measured}

    def job(each: status.JobStatus) -> dict[str, Any]:
        cpu, memory = _rounded(view.job_cpu.get(each.job)), view.job_memory.get(each.job)
        ranks = top_ranks.document(view.ranks, each.job) if view.ranks else {}
        return {**documents.job(each), "cpu_percent": cpu, "memory": memory, **ranks}

    nodes, jobs = list(map(node, view.status.nodes)), list(map(job, view.jobs.jobs))
    return {**documents.universe(view.status), "nodes": nodes, "jobs": jobs}


def _rounded(percent: float | None) -> int | None:
    return None if percent is None else round(percent)


def draw(view: View, width: int | None, height: int | None) -> list[tuple[str, str]]:
    """The lines of one view, each with its style."""
    state = view.status
    up = [node for node in state.nodes if node.state == "up"]
    used, slots = sum(node.used for node in up), sum(node.slots for node in up)
    lines = [
        (cell(f"{state.name}: {state.state}, up {duration(state.now - state.started)}"), "bold"),
        (
            f"Nodes: {len(up)} of {len(state.nodes)} up   Slots: {used} of {slots} in use   "
            f"Jobs: {state.running} running, {state.queued} queued",
            "",
        ),
    ]
    if view.ranks:
        findings, rows = top_ranks.draw(view.ranks, width)
        lines += [("", "")] * bool(findings) + findings[: height and height // 3]
        tables = [_running(view, width), (rows, len(rows) - 1)]
    else:
        tables = [_nodes(view, width), _running(view, width), _queue(view, width)]
    sections = [(rows, total) for rows, total in tables if total]
    wanted = [len(rows) - 1 + (total >= len(rows)) for rows, total in sections]
    shares = _share(wanted, height - len(lines) - 2 * len(sections)) if height else wanted
    for ((heads, *rows), total), share in zip(sections, shares, strict=True):
        lines += [("", ""), (heads.ljust(width or 0), "reverse")]
        shown = rows if share >= total else rows[: max(share - 1, 0)]
        lines += [(row, "") for row in shown]
        if len(shown) < total:
            lines.append((f"and {total - len(shown):,} more", "dim"))
    return [(clip(text, width) if width else text, style) for text, style in lines[:height]]


def _share(wanted: list[int], room: int) -> list[int]:
    """Deal out lines in turn, so that no long table crowds out the others."""
    shares = [0] * len(wanted)
    for _ in range(room):
        if short := [index for index, count in enumerate(wanted) if shares[index] < count]:
            shares[min(short, key=shares.__getitem__)] += 1
    return shares


def _nodes(view: View, width: int | None) -> tuple[list[str], int]:
    """Those in trouble come first, and then the busiest."""
    rows = []
    for node in sorted(view.status.nodes, key=lambda n: (n.name in view.usage, -n.used)):
        slots = f"{node.used}/{node.slots}"
        if usage := view.usage.get(node.name):
            memory = f"{size(usage.memory - usage.memory_available)}/{size(usage.memory)}"
            cpu = round(view.node_cpu[node.name])
            rows.append([node.name, node.state, slots, cpu, f"{usage.load:.1f}", memory])
        elif node.state == "lost":
            rows.append([node.name, "lost", None, None, None, None])
        else:
            rows.append([node.name, "silent", slots, None, None, None])
    heads = "NODE STATE SLOTS CPU% LOAD MEMORY"
    return table(heads, rows, right=heads.split()[2:], elastic=["NODE"], width=width), len(rows)


def _running(view: View, width: int | None) -> tuple[list[str], int]:
    rows = []
    for job in sorted(view.jobs.jobs, key=lambda job: -round(view.job_cpu.get(job.job, 0))):
        if job.state != "queued":
            memory = size(view.job_memory[job.job]) if job.job in view.job_memory else None
            usage = _rounded(view.job_cpu.get(job.job)), memory, age(job, view.jobs.now)
            rows.append([job.job, job.state, job.size, *usage, job.hosts, title(job)])
    heads = "JOB STATE RANKS CPU% MEMORY TIME HOSTS COMMAND"
    right = ["JOB", "RANKS", "CPU%", "MEMORY", "TIME"]
    return table(heads, rows, right=right, elastic=["HOSTS", "COMMAND"], width=width), len(rows)


def _queue(view: View, width: int | None) -> tuple[list[str], int]:
    queued = [job for job in view.jobs.jobs if job.state == "queued"]
    rows = [[job.job, job.size, age(job, view.jobs.now), title(job)] for job in queued]
    heads = "QUEUED RANKS WAITED COMMAND"
    lines = table(heads, rows, right=heads.split()[:3], elastic=["COMMAND"], width=width)
    return lines, len(rows) + view.jobs.more_queued


def _watch(head: Channel, view: View, interval: float, watch: float) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Leave the terminal as we found it.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    due = time.monotonic() + _FIRST_INTERVAL
    try:
        while True:
            with _single_keys(), console.screen() as screen:
                keys, drawn = b"", None
                while _SUSPEND not in keys:
                    if time.monotonic() >= due:
                        view = look(head, view, watch)
                        due, drawn = time.monotonic() + interval, None
                    if drawn != (drawn := console.size):
                        lines = [Text(text, style) for text, style in draw(view, *drawn)]
                        screen.update(Text("\n").join(lines))
                    if set(keys := _read_keys()) & set(_QUIT):
                        return
            os.kill(os.getpid(), signal.SIGTSTP)
    except DisconnectedError:
        show(cell(f"The universe {view.status.name} has ended."))


def _read_keys() -> bytes:
    """Returns soon, so that a new size of the window is noticed."""
    if not select.select([_STDIN], [], [], 0.1)[0]:
        return b""
    return os.read(_STDIN, 64) or _QUIT


@contextmanager
def _single_keys() -> Iterator[None]:
    """Ctrl-C and Ctrl-Z come as keys too: the screen must be given back before they act."""
    before, mode = termios.tcgetattr(_STDIN), termios.tcgetattr(_STDIN)
    mode[3] &= ~(termios.ICANON | termios.ECHO | termios.ISIG)
    mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
    termios.tcsetattr(_STDIN, termios.TCSANOW, mode)
    try:
        yield
    finally:
        termios.tcsetattr(_STDIN, termios.TCSANOW, before)
