"""A job's result as users get it: in the file of --report, and in the Python API's results.

docs/report.md describes the fields. Adding one keeps FORMAT; any other change raises it.
"""

import signal
from collections.abc import Sequence
from typing import Any, Literal

from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult

FORMAT = 1

RankState = Literal["succeeded", "failed", "stopped", "lost", "unstarted"]


class RankOutcome(Record):
    """What became of one rank. Of one that was lost or never started, little is known."""

    rank: int
    host: str
    state: RankState
    pid: int | None = None
    returncode: int | None = None  # Negative for a signal, as in subprocess.
    started: float | None = None
    ended: float | None = None
    peak_memory: int | None = None  # In bytes.


def rank_outcomes(result: JobResult) -> list[RankOutcome]:
    """Each rank of the submitted job, in order. The request must have had `want_ranks`."""
    if result.map is None:
        return []
    failures = [failure for failure in result.failures if failure.job == result.job]
    failed = {rank for each in failures if each.kind != "node" for rank in each.ranks}
    lost = {host for each in failures if each.kind == "node" for host in each.hosts}
    known: dict[int, RankOutcome] = {}
    for node in result.exits:
        for done in node.exits() if node.job == result.job else ():
            state: RankState = "succeeded"
            if done.rank in failed or (done.returncode and not done.stopped):
                state = "failed"
            elif done.stopped:
                state = "stopped"
            facts = done.pid, done.returncode, done.started, done.ended, done.peak_memory
            known[done.rank] = RankOutcome(done.rank, node.host, state, *facts)
    for rank in range(result.size):
        if rank not in known:
            host = result.map.host_of(rank)
            known[rank] = RankOutcome(rank, host, "lost" if host in lost else "unstarted")
    return [known[rank] for rank in range(result.size)]


def as_report(result: JobResult, earlier: Sequence[JobResult] = ()) -> dict[str, Any]:
    """Plain data, ready for JSON. `earlier` are the attempts that ended in a restart."""
    return {
        "format": FORMAT,
        "job": result.job,
        **_attempt(result),
        "restarts": result.restarts,
        "earlier_attempts": [_attempt(each) for each in earlier],
    }


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def plain(value: Any) -> Any:
    """Records as dicts, at any depth."""
    if isinstance(value, Record):
        return {name: plain(getattr(value, name)) for name in value._fields}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def _attempt(result: JobResult) -> dict[str, Any]:
    return {
        "status": result.status,
        "size": result.size,
        "started": result.started or None,
        "ended": result.ended,
        "failures": list(map(_failure, result.failures)),
        "ranks": plain(rank_outcomes(result)),
        "stacks": plain(result.stacks),
    }


def _failure(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.kind,
        "status": failure.status,
        "signal": signal_name(failure.signal) if failure.signal else None,
        "time": failure.time,
        "job": failure.job,
        "ranks": failure.ranks,
        "hosts": failure.hosts,
        "pid": failure.pid or None,
        "detail": failure.detail,
        "remedy": failure.remedy,
        "stderr": failure.tail.decode(errors="replace"),
    }
