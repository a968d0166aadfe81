"""Saying why a job failed."""

import signal

from pyrun.launcher.messages import say
from pyrun.protocol.hostlist import fold, fold_numbers
from pyrun.protocol.report import Failure, JobResult


def show_failure(result: JobResult) -> None:
    for failure in result.failures:
        say(f"{_headline(failure)} {failure.detail} {failure.remedy}".strip())


def _headline(failure: Failure) -> str:
    hosts = fold(sorted(failure.hosts))
    who = f"rank{'s' * (len(failure.ranks) > 1)} {fold_numbers(sorted(failure.ranks))} on {hosts}"
    match failure.kind:
        case "exit":
            return f"{who} exited with status {failure.status}."
        case "exception":
            return f"{who} raised an uncaught exception."
        case "signal":
            return f"{who} was killed by {signal.Signals(failure.signal).name}."
        case "abort":
            return f"{who} aborted the job with status {failure.status}."
        case "unfinalized":
            return f"{who} exited without calling MPI_Finalize."
        case "deserted":
            return f"{who} exited."
        case "start" | "node":
            return f"on {hosts}:"
        case "interrupt":
            return f"The job was ended by {signal.Signals(failure.signal).name}."
    return ""
