"""`pyorted ps` and `kill`: the jobs of a universe, and their ranks."""

import signal
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from pyrun.launcher.display.messages import printable, write_text
from pyrun.launcher.pyorted import detached, documents, universes
from pyrun.launcher.pyorted.display import (
    cell,
    duration,
    json_option,
    screen_width,
    show,
    show_json,
    size,
    table,
)
from pyrun.protocol import status
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.hostlist import fold, fold_numbers, natural

_QUEUE_SHOWN = 20
# As when they are sent to pyrun itself, these end the job, and the others only reach its ranks.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL)


class Listing(NamedTuple):
    universe: str
    jobs: status.Jobs
    ranks: dict[int, list[tuple[str, status.RankUsage]]]  # By job: each with its host, in order.
    silent: list[str]


@click.command()
@universes.universe_argument
@click.option("-r", "--ranks", "by_rank", is_flag=True, help="Show a line for each rank.")
@click.option(
    "-a",
    "--all",
    "whole",
    is_flag=True,
    help=f"List all queued jobs, not the first {_QUEUE_SHOWN}.",
)
@click.option("--history", is_flag=True, help="List detached jobs, also those that have ended.")
@json_option
def ps(universe: str | None, by_rank: bool, whole: bool, history: bool, as_json: bool) -> None:
    """List jobs, with their ranks, hosts, pids and states.

    With no universe named, those of all your universes and runs on this host.
    """
    if history:
        detached.show_history(universe, as_json)
        return
    most_queued = None if whole or as_json else _QUEUE_SHOWN
    listings = list(universes.survey(universe, lambda head: _list(head, most_queued)))
    if as_json:
        show_json({"jobs": [job for listing in listings for job in _documents(listing)]})
    elif not listings:
        show(universes.none_running())
    else:
        lines = []
        for listing in listings:
            lines += [] if universe else ["", cell(f"Universe {listing.universe}")]
            lines += _rank_table(listing) if by_rank else _job_table(listing)
        show(*lines[0 if universe else 1 :])
    for listing in listings:
        if listing.silent:
            write_text(printable(f"pyorted: There was no answer from {fold(listing.silent)}.\n"))


def _list(head: Channel, most_queued: int | None) -> Listing:
    name = universes.ask(head, status.GetStatus()).name
    jobs: status.Jobs = universes.ask(head, status.ListJobs(most_queued))
    measured: status.Measurements = universes.ask(head, status.MeasureNodes())
    ranks: dict[int, list[tuple[str, status.RankUsage]]] = {}
    for node in measured.nodes:
        for part in node.parts:
            ranks.setdefault(part.job, []).extend((node.name, rank) for rank in part.ranks)
    for members in ranks.values():
        members.sort(key=lambda member: member[1].rank)
    return Listing(name, jobs, ranks, measured.silent)


def _documents(listing: Listing) -> Iterator[dict[str, Any]]:
    for job in listing.jobs.jobs:
        ranks = [documents.rank(*each) for each in listing.ranks.get(job.job, ())]
        yield {"universe": listing.universe, **documents.job(job), "ranks": ranks}


def age(job: status.JobStatus, now: float) -> str:
    """For how long it has run, or else waited."""
    return duration(now - (job.launched or job.submitted))


def title(job: status.JobStatus) -> str:
    return job.title if job.parent is None else f"(from job {job.parent}) {job.title}"


def _job_table(listing: Listing) -> list[str]:
    rows = []
    for job in listing.jobs.jobs:
        alive = [r for _, r in listing.ranks.get(job.job, ()) if r.state != "exited"]
        pids = fold_numbers(sorted({rank.pid for rank in alive if rank.pid}))
        suspended = alive and all(rank.state == "stopped" for rank in alive)
        state = "suspended" if suspended and job.state == "running" else job.state
        rows.append(
            [job.job, state, job.size, job.hosts, pids, age(job, listing.jobs.now), title(job)]
        )
    lines = table(
        "JOB STATE RANKS HOSTS PIDS TIME COMMAND",
        rows,
        right=["JOB", "RANKS", "TIME"],
        elastic=["HOSTS", "PIDS", "COMMAND"],
        width=screen_width(),
    )
    if more := listing.jobs.more_queued:
        lines.append(f"And {more:,} more in the queue: --all lists them.")
    return lines


def _rank_table(listing: Listing) -> list[str]:
    rows = [
        [job.job, rank.rank, host, rank.pid, *_state_and_usage(rank), title(job)]
        for job in listing.jobs.jobs
        for host, rank in listing.ranks.get(job.job, ())
    ]
    return table(
        "JOB RANK HOST PID STATE CPU MEMORY COMMAND",
        rows,
        right=["JOB", "RANK", "PID", "CPU", "MEMORY"],
        elastic=["HOST", "COMMAND"],
        width=screen_width(),
    )


def _state_and_usage(rank: status.RankUsage) -> list[str | None]:
    if rank.returncode is None:
        return [rank.state, duration(rank.cpu), size(rank.memory)]
    how = f"exited {rank.returncode}" if rank.returncode >= 0 else f"signal {-rank.returncode}"
    return [how, None, None]


def complete_job(ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
    def numbers(head: Channel) -> list[str]:
        jobs = universes.ask(head, status.ListJobs(_QUEUE_SHOWN), timeout=1).jobs
        return [str(job.job) for job in jobs]

    found = universes.peek(ctx.params.get("universe"), numbers) or []
    return [number for number in found if number.startswith(incomplete)]


def _complete_signal(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
    names = [each.name.removeprefix("SIG") for each in signal.Signals]
    return [name for name in names if name.startswith(incomplete.upper())]


@click.command()
@click.argument(
    "jobs", metavar="JOB...", type=int, nargs=-1, required=True, shell_complete=complete_job
)
@click.option(
    "-s",
    "--signal",
    "word",
    metavar="SIGNAL",
    default="TERM",
    shell_complete=_complete_signal,
    help="A name or a number. TERM (the default), INT, HUP, QUIT and KILL end the job; any other "
    "is passed to its ranks.",
)
@universes.universe_option
@json_option
def kill(jobs: tuple[int, ...], word: str, universe: str | None, as_json: bool) -> None:
    """End jobs, or take them off the queue, and return when their processes are gone.

    What outlasts the job's grace period gets SIGKILL. A spawned job ends with its whole family.
    """
    number = _signal_number(word)
    if wrong := [job for job in jobs if not 0 < job < 1 << 63]:
        raise UsageError(f"There is no job {wrong[0]}.", "`pyorted ps` lists the jobs.")
    request = status.KillJob if number in _ENDING else status.SignalJob
    done, missing = [], []
    with universes.watched(universe) as head:  # The grace period is the job's: no timeout below.
        # The latest first, or the end of each would start the next that waits.
        for job in sorted(set(jobs), reverse=True):
            try:
                universes.ask(head, request(job, number), timeout=None)
                done.append(job)
            except NotFoundError as error:
                missing.append(error)
    if as_json:
        show_json({"jobs": sorted(done), "signal": number, "ended": number in _ENDING})
    if missing:
        message = " ".join(error.message for error in reversed(missing))
        raise NotFoundError(message, missing[0].remedy)


def _signal_number(word: str) -> int:
    number = natural(word) or getattr(signal.Signals, "SIG" + word.upper().removeprefix("SIG"), 0)
    if not 0 < number < signal.NSIG:
        raise UsageError(
            f"--signal cannot be {word!r}.", "Give a name such as USR1, or a number: see `kill -l`."
        )
    return int(number)
