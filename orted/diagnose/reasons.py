"""Finding the rank that said why a job failed, and the stream on which it did.

Many programs print an error on rank 0's stdout, and then all ranks exit with status 1. Which of
them is first is chance, and rank 0 may be stopped before it gets that far. So each node offers the
output that reads like an error, and the head chooses.
"""

import re

from pyrun.protocol.crash import Reason
from pyrun.protocol.report import Failure

_LAST_LINES = 8
# Seconds. Another rank's words count from so long before the failure, until so long after it.
BEFORE, _AFTER = 10.0, 2.0
_ERROR = re.compile(
    r"\b(?:\w*error|\w*exception|fatal|panic|abort(?:ed|ing)|failed|cannot|can't|could not"
    r"|unable to|invalid|no such|not found|does not exist|unrecognized|unknown|denied|usage:)"
    r"(?!\w)",
    re.IGNORECASE,
)
# A solver's "L2 error = 3e-5" or a table's heading, a count of none, and what is not meant to end.
_HARMLESS = re.compile(
    r"error[\s=:]*(?:(?:is|of|norm)[\s=:]*)?[-+]?(?:\d*\.\d|\d+e[-+]?\d|0$)"
    r"|\b(?:0|no) +(?:error|failed)|failed\W+0\b|warning|\bMPI_Abort\b|^(?:[\w|/()]+\s{2,}){2,}",
    re.IGNORECASE,
)
# What ranks say when a peer has gone, or when they are being stopped.
_FALLOUT = re.compile(
    r"\bpeer\b|connection (?:reset|closed|refused)|broken pipe|SIGTERM|signal(?: number)? 15"
    r"|terminated|(?:Other MPI|communication|transport) error",
    re.IGNORECASE,
)


def error_in(tail: bytes) -> str:
    """The last lines, from the first of them that reads like an error message; or nothing."""
    lines = tail.decode(errors="replace").rstrip().split("\n")[-_LAST_LINES:]
    for at, line in enumerate(each[:500].strip() for each in lines):
        if _ERROR.search(line) and not _HARMLESS.search(line):
            return "\n".join(lines[at:])
    return ""


def with_reason(failures: list[Failure], reasons: list[Reason]) -> list[Failure]:
    """The failures, with a reason for the cause if its own stderr gives none."""
    if not failures or not failures[0].ranks or error_in(failures[0].tail):
        return failures
    cause, *later = failures
    if cause.kind not in ("exit", "abort", "signal", "unfinalized", "deserted"):
        return failures
    reasons = [each for each in reasons if each.job == cause.job]
    if own := next((each for each in reasons if each.rank == cause.ranks[0]), None):
        return [cause.replace(reason=own), *later]
    if cause.kind not in ("exit", "abort") or cause.crash:
        return failures
    for reason in reasons:
        if -BEFORE < reason.time - cause.time < _AFTER and not _FALLOUT.search(reason.text):
            own_failure = next((each for each in failures if _has(each, reason)), None)
            if own_failure is None:
                return [cause.replace(reason=reason), *later]
            if own_failure.kind in ("exit", "abort") and own_failure.status == cause.status:
                rest = [each for each in later if each is not own_failure]
                return [_led_by(reason, own_failure, cause), *rest]
    return failures


def _has(failure: Failure, reason: Reason) -> bool:
    return failure.job == reason.job and reason.rank in failure.ranks


def _led_by(reason: Reason, own: Failure, cause: Failure) -> Failure:
    """One failure for the rank that said why, and for those that merely exited with it."""
    return own.replace(
        time=cause.time,
        ranks=list(dict.fromkeys([reason.rank, *own.ranks, *cause.ranks])),
        hosts=list(dict.fromkeys([reason.host, *own.hosts, *cause.hosts])),
        pid=reason.pid,
        reason=reason if reason.stream == "stdout" else None,
    )
