"""`pyorted wait` and `logs`, and the table of `ps --history`: following detached jobs."""

import signal
import sys
import time
from typing import Any

import click

from pyrun.launcher.display.messages import STDERR, STDOUT, say, write_stream
from pyrun.launcher.pyorted import universes
from pyrun.launcher.pyorted.display import (
    cell,
    duration,
    json_option,
    screen_width,
    show,
    show_json,
    table,
)
from pyrun.protocol import detached
from pyrun.protocol.channel import Channel
from pyrun.protocol.status import GetStatus

_POLL = 0.1  # Seconds.
_JOB = click.IntRange(1, (1 << 63) - 1)


@click.command()
@click.argument("jobs", metavar="JOB...", type=_JOB, nargs=-1, required=True)
@universes.universe_option
@json_option
def wait(jobs: tuple[int, ...], universe: str | None, as_json: bool) -> int:
    """Wait for detached jobs to end, and exit with the status of the first of them that failed."""
    with universes.watched(universe) as head:
        ended: list[detached.DetachedJob] = [
            universes.ask(head, detached.AwaitJob(job), timeout=None) for job in jobs
        ]
    failed = [job for job in ended if job.status]
    if as_json:
        show_json({"jobs": list(map(_document, ended))})
    for job in () if as_json else failed:
        say(f"Job {job.job} ended with status {job.status}: {job.cause}", "pyorted")
    return failed[0].status or 0 if failed else 0


@click.command()
@click.argument("job", type=_JOB)
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the job has ended.")
@universes.universe_option
def logs(job: int, follow: bool, universe: str | None) -> None:
    """Print a detached job's output so far: its stdout on stdout, and its stderr on stderr."""
    positions = {STDOUT: 0, STDERR: 0}
    with universes.watched(universe) as head:
        try:
            while sum(_catch_up(head, job, each, positions) for each in positions) < 2 and follow:
                time.sleep(_POLL)
        except BrokenPipeError:
            sys.exit(128 + signal.SIGPIPE)


def _catch_up(head: Channel, job: int, stream: int, positions: dict[int, int]) -> bool:
    """Returns whether the log is complete."""
    while True:
        request = detached.ReadLog(job, stream, positions[stream])
        piece: detached.LogPiece = universes.ask(head, request, timeout=None)
        if not piece.data:
            return piece.complete
        write_stream(stream, piece.data)
        positions[stream] += len(piece.data)


def show_history(universe: str | None, as_json: bool) -> None:
    def look(head: Channel) -> tuple[str, float, list[detached.DetachedJob]]:
        status = universes.ask(head, GetStatus())
        jobs = universes.ask(head, detached.GetHistory()).jobs if status.resident else []
        return status.name, status.now, jobs

    found = list(universes.survey(universe, look))
    if as_json:
        listed = [{"universe": name, **_document(job)} for name, _, jobs in found for job in jobs]
        show_json({"jobs": listed})
        return
    lines = []
    for name, now, jobs in found:
        rows = [
            [j.job, j.state, j.status, duration(now - j.submitted), j.title, j.cause] for j in jobs
        ]
        lines += [] if universe else ["", cell(f"Universe {name}")]
        lines += table(
            "JOB STATE STATUS AGE COMMAND CAUSE",
            rows,
            right=["JOB", "STATUS", "AGE"],
            elastic=["COMMAND", "CAUSE"],
            width=screen_width(),
        )
    show(*lines[0 if universe else 1 :] or [universes.none_running()])


def _document(job: detached.DetachedJob) -> dict[str, Any]:
    return {
        "job": job.job,
        "title": job.title,
        "state": job.state,
        "status": job.status,
        "cause": job.cause or None,
        "attempts": job.attempts,
        "submitted": job.submitted,
        "ended": job.ended,
    }
