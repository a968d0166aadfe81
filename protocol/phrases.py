"""The words for ranks, signals and failures, the same on the screen and in an exception."""

import signal
from collections.abc import Collection
from typing import TYPE_CHECKING

from pyrun.protocol.hostlist import fold, fold_numbers, split_items
from pyrun.protocol.notices import Note
from pyrun.protocol.report import Failure, JobResult

if TYPE_CHECKING:
    from pyrun.protocol.sweeps import Summary

_LONGEST_LIST = 32  # Characters. Ranks that were dealt to the nodes in turn do not fold.
_MOST_COMMANDS = 8


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def name_ranks(ranks: Collection[int]) -> str:
    """`rank 3`, `ranks 0-63`, or `256 ranks (0,2,4,...,510)`."""
    folded = fold_numbers(sorted(ranks))
    if len(folded) > _LONGEST_LIST:
        return f"{len(ranks)} ranks ({_shortened(folded)})"
    return f"rank{'s' * (len(ranks) > 1)} {folded}"


def name_hosts(hosts: Collection[str]) -> str:
    """`node01`, `node[01-04]`, or `40 hosts (ash,beech,...,yew)`."""
    names = sorted(set(hosts), key=lambda name: (len(name), name))  # node9 before node10.
    folded = fold(names)
    if len(folded) > 2 * _LONGEST_LIST and len(names) > 3:
        items = split_items(folded)
        if len(items) > 3:
            return f"{len(names)} hosts ({items[0]},{items[1]},...,{items[-1]})"
        return f"{len(names)} hosts ({_shortened(folded)})"
    return folded


def ranks_on(
    ranks: Collection[int], hosts: Collection[str], job: int = 0, submitted_job: int = 0
) -> str:
    """`ranks 0-7 on node[01-02]`, or `rank 0 of spawned job 2 on node01`."""
    return f"{name_ranks(ranks)}{_of_job(job, submitted_job)} on {name_hosts(hosts)}"


def headline(failure: Failure, submitted_job: int) -> str:
    """What happened first and to whom, with no full stop; or nothing, if `detail` says it all."""
    match failure.kind:
        case "start":
            return f"The job could not start on {name_hosts(failure.hosts)}"
        case "node" if failure.ranks:
            whom = name_ranks(failure.ranks) + _of_job(failure.job, submitted_job)
            return f"The job lost {name_hosts(failure.hosts)}, with {whom}"
        case "node" if failure.status == 128 + signal.SIGTERM:
            return f"{name_hosts(failure.hosts)} left the job"
        case "node":
            return f"The job failed on {name_hosts(failure.hosts)}"
        case "interrupt":
            return f"The job was ended by {signal_name(failure.signal)}"
        case "timeout" | "stall" | "output" | "refused" | "head" | "resize":
            return ""
    who = ranks_on(failure.ranks[:1], failure.hosts[:1], failure.job, submitted_job)
    pid = f" (pid {failure.pid})" * bool(failure.pid)
    return f"{who}{pid} {deed(failure)}"


def deed(failure: Failure, plural: bool = False) -> str:
    """What the ranks of a failure did, and where."""
    return _deed(failure, plural) + (failure.crash.where if failure.crash else "")


def _deed(failure: Failure, plural: bool) -> str:
    match failure.kind:
        case "exception":
            return "raised an uncaught exception"
        case "signal":
            return f"{'were' if plural else 'was'} killed by {signal_name(failure.signal)}"
        case "abort":
            return f"aborted the job with status {failure.status}"
        case "unfinalized":
            return "exited without calling MPI_Finalize"
        case "unconnected":
            return "ran an MPI program that did not connect to pyrun"
        case "deserted":
            return "exited too soon"
    return f"exited with status {failure.status}"


def last_words(failure: Failure) -> str:
    """The one line of the ranks' output that is likeliest to say why."""
    if failure.reason:
        return failure.reason.text.partition("\n")[0].strip()
    tail = failure.crash.words if failure.crash else failure.tail
    return tail.rstrip().rpartition(b"\n")[2].decode(errors="replace").strip()


def cause_in_brief(result: JobResult) -> str:
    """Why a job failed, in a line: what its ranks did, and their last words."""
    failure = result.failures[0]
    if failure.ranks and failure.kind != "node":
        words = "" if failure.crash and failure.crash.where else last_words(failure)
        return ": ".join(filter(None, (deed(failure), failure.detail or words[:200])))
    sentence = failure.detail if failure.kind != "node" else ""
    return (sentence or headline(failure, result.job)).rstrip(".")


def sweep_summary(summary: "Summary", journal: str) -> str:
    progress = summary.progress
    left = progress.total - progress.succeeded - progress.failed
    counts = [f"{progress.succeeded:,} succeeded"]
    counts += [f"{progress.failed:,} failed"] * bool(progress.failed)
    counts += [f"{left:,} left"] * bool(left)
    earlier = f" ({progress.earlier:,} had ended before)" * bool(progress.earlier)
    lines = [
        f"Of {counted(progress.total, 'case')}, {', '.join(counts)}{earlier}. {summary.stopped}"
    ]
    for cause in sorted(summary.causes, key=lambda cause: -cause.count):
        more = f" and {cause.count - len(cause.cases):,} more" * (cause.count > len(cause.cases))
        lines += (
            f"  {counted(cause.count, 'case')}: {cause.text}",
            f"    {', '.join(cause.cases)}{more}",
        )
    if left or progress.failed:
        flag, which = ("--retry-failed", "failed ones") if progress.failed else ("--resume", "rest")
        lines.append(
            f"To run the {which}{' and the rest' * bool(left and progress.failed)}, add {flag}."
        )
    lines.append(f"For the table: pyorted results {journal}")
    return "\n".join(map(str.rstrip, lines))


def name_commands(commands: Collection[str]) -> str:
    """The first few different ones, quoted, since they hold blanks."""
    names = [f"`{each}`" for each in sorted(set(commands))]
    more = f" and {len(names) - _MOST_COMMANDS} more" * (len(names) > _MOST_COMMANDS)
    return ", ".join(names[:_MOST_COMMANDS]) + more


def note_text(note: Note) -> str:
    return f"On {name_hosts(note.hosts)}: {note.text}"


def _of_job(job: int, submitted_job: int) -> str:
    return f" of spawned job {job}" * (job != submitted_job)


def _shortened(folded: str) -> str:
    items = folded.split(",")
    return folded if len(items) < 5 else ",".join([*items[:3], "...", items[-1]])
