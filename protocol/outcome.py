"""A job's result as users get it: in the file of --report, and in the Python API's results.

docs/report.md describes the fields. Adding one keeps FORMAT; any other change raises it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.phrases import signal_name
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult

if TYPE_CHECKING:
    from pyrun.protocol.crash import Crash, Reason
    from pyrun.protocol.stacks import Frame, StackGroup, Stacks

FORMAT = 1

RankState = Literal["succeeded", "failed", "stopped", "lost", "unstarted"]
# One start of a job: how it ended, and the maps of the job and of those it spawned, by number.
Attempt = tuple[JobResult, Mapping[int, JobMap]]


class RankOutcome(Record):
    """What became of one rank. Of one that was lost or never started, little is known."""

    job: int
    rank: int
    host: str
    state: RankState
    pid: int | None = None
    returncode: int | None = None  # Negative for a signal, as in subprocess.
    started: float | None = None  # In seconds since the epoch, on the head's clock.
    ended: float | None = None
    peak_memory: int | None = None  # In bytes.


def rank_outcomes(result: JobResult, maps: Mapping[int, JobMap]) -> Iterator[RankOutcome]:
    """Each rank of each job, in order. The request must have had `want_ranks`."""
    own = [failure for failure in result.failures if failure.kind != "node"]
    failed = {(failure.job, rank) for failure in own for rank in failure.ranks}
    losses = (each for each in result.failures if each.kind in ("node", "interrupt"))
    lost = {host for each in losses for host in each.hosts}
    exits = {(node.job, done.rank): done for node in result.exits for done in node.exits()}
    for job, job_map in maps.items():
        seats = sorted((rank, host) for host in job_map.hosts for rank in job_map.ranks_on(host))
        for rank, host in seats:
            done = exits.get((job, rank))
            state: RankState
            if (job, rank) in failed or (done and done.returncode and not done.stopped):
                state = "failed"
            elif done:
                state = "stopped" if done.stopped else "succeeded"
            else:
                state = "lost" if host in lost else "unstarted"
            if done:
                facts = done.pid, done.returncode, done.started, done.ended, done.peak_memory
                yield RankOutcome(job, rank, host, state, *facts)
            else:
                yield RankOutcome(job, rank, host, state)


def as_report(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Plain data, ready for JSON. All but the last attempt ended in a restart."""
    *earlier, last = attempts
    return {
        "format": FORMAT,
        "job": last[0].job,
        "restarts": len(earlier),
        **_attempt(*last),
        "earlier_attempts": [_attempt(*each) for each in earlier],
    }


def _attempt(result: JobResult, maps: Mapping[int, JobMap]) -> dict[str, Any]:
    ranks = list(rank_outcomes(result, maps))
    return {
        "status": result.status,
        "size": result.size,
        "started": result.started if maps else None,
        "ended": result.ended,
        "failures": list(map(_failure, result.failures)),
        "ranks": [_rank(each) for each in ranks if each.job == result.job],
        "spawned": [_rank(each) for each in ranks if each.job != result.job],
        "stacks": [stacks_document(cast("Stacks", each)) for each in result.stacks],
        "notes": [{"text": note.text, "hosts": note.hosts} for note in result.notes],
    }


def _rank(outcome: RankOutcome) -> dict[str, Any]:
    return {
        "job": outcome.job,
        "rank": outcome.rank,
        "host": outcome.host,
        "state": outcome.state,
        "pid": outcome.pid,
        "returncode": outcome.returncode,
        "started": outcome.started,
        "ended": outcome.ended,
        "peak_memory": outcome.peak_memory,
    }


def _failure(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.kind,
        "status": failure.status,
        "time": failure.time,
        "job": failure.job,
        "ranks": list(failure.ranks),
        "hosts": list(failure.hosts),
        "pid": failure.pid or None,
        "signal": signal_name(failure.signal) if failure.signal else None,
        "detail": failure.detail,
        "remedy": failure.remedy,
        "tail": failure.tail.decode(errors="replace"),
        "crash": _crash(failure.crash) if failure.crash else None,
        "reason": _reason(failure.reason) if failure.reason else None,
    }


def _crash(crash: "Crash") -> dict[str, Any]:
    return {
        "signal": signal_name(crash.signal) if crash.signal else None,
        "place": _frames([crash.place])[0] if crash.place else None,
        "frames": _frames(crash.frames),
        "core": crash.core or None,
        "note": crash.note,
    }


def _reason(reason: "Reason") -> dict[str, Any]:
    return {"rank": reason.rank, "host": reason.host, "stream": reason.stream, "text": reason.text}


def stacks_document(stacks: "Stacks") -> dict[str, Any]:
    """As in a report, and in `pyorted stack --json`."""
    return {
        "job": stacks.job,
        "size": stacks.size,
        "groups": list(map(_group, stacks.groups)),
        "waits": [
            {"place": wait.place, "absent": wait.absent, "hosts": wait.hosts, "exact": wait.exact}
            for wait in stacks.waits
        ],
        "silent": stacks.silent,
    }


def _group(group: "StackGroup") -> dict[str, Any]:
    return {
        "ranks": group.ranks,
        "hosts": group.hosts,
        "pid": group.pid,
        "program": group.program,
        "states": group.states,
        "tool": group.tool,
        "frames": _frames(group.frames),
        "threads": list(map(_frames, group.threads)),
        "note": group.note,
    }


def _frames(frames: "list[Frame]") -> list[dict[str, Any]]:
    return [
        {"function": each.function, "file": each.file, "line": each.line, "source": each.source}
        for each in frames
    ]
