"""What a job that was started from Python comes to."""

import signal
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold, fold_numbers
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult
from pyrun.protocol.tree import STDERR, STDOUT

Text = TypeVar("Text", str, bytes)
Piece = tuple[int, int, int, bytes]  # Of output: its job, rank and stream, and the data.


class RankResult(Generic[Text], Record):
    """What became of one rank. Times are seconds since the epoch, on the head's clock."""

    job: int
    rank: int
    host: str
    pid: int = 0
    returncode: int | None = None  # Negative for a signal; None if it never ran, or was lost.
    stopped: bool = False  # It was still running when pyrun began to end the job.
    started: float = 0.0
    ended: float = 0.0
    peak_memory: int = 0  # In bytes.
    stdout: Text | None = None
    stderr: Text | None = None


class Result(Generic[Text], Record):
    """How a job ended. The output is None unless it was captured."""

    args: list[str]
    returncode: int  # What the pyrun command would exit with.
    stdout: Text | None
    stderr: Text | None
    ranks: list[RankResult[Text]]  # In rank order, of the last attempt.
    spawned: list[RankResult[Text]]  # Those of the jobs that it spawned.
    failures: list[Failure]  # The cause first.
    job: int
    started: float
    ended: float
    restarts: int

    def check_returncode(self) -> None:
        """Raise JobError unless the job succeeded."""
        if self.returncode:
            raise JobError(_cause(self), self.failures[0].remedy, self)

    def __repr__(self) -> str:
        names = "args", "returncode", "stdout", "stderr"
        shown = [
            f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None
        ]
        return f"Result({', '.join(shown)}, <{len(self.ranks)} ranks>)"


class JobError(PyrunError):
    """A job failed. Its `result` has the particulars."""

    def __init__(self, message: str, remedy: str, result: Result[Any]) -> None:
        super().__init__(message, remedy)
        self.args = message, remedy, result
        self.result = result


def build_result(
    args: list[str],
    report: JobResult,
    maps: Mapping[int, JobMap],
    output: list[Piece] | None,
    text: bool,
) -> Result[Any]:
    """`maps` are those of the last attempt, by job; `output` is None if it was not captured."""
    pieces: dict[tuple[int, int, int], list[bytes]] = {}
    for job, rank, stream, data in output or ():
        pieces.setdefault((job, rank, stream), []).append(data)

    def joined(parts: list[bytes]) -> Any:
        if output is None:
            return None
        return b"".join(parts).decode(errors="replace") if text else b"".join(parts)

    exits = {(node.job, done.rank): done for node in report.exits for done in node.exits()}
    ranks: list[RankResult[Any]] = []
    for job, job_map in maps.items():
        seats = sorted((rank, host) for host in job_map.hosts for rank in job_map.ranks_on(host))
        for rank, host in seats:
            done = exits.get((job, rank))
            ending = (
                (
                    done.pid,
                    done.returncode,
                    done.stopped,
                    done.started,
                    done.ended,
                    done.peak_memory,
                )
                if done
                else (0, None, False, 0.0, 0.0, 0)
            )
            own = [joined(pieces.get((job, rank, stream), [])) for stream in (STDOUT, STDERR)]
            ranks.append(RankResult(job, rank, host, *ending, *own))
    stdout, stderr = (
        joined([piece[3] for piece in output or () if piece[2] == stream])
        for stream in (STDOUT, STDERR)
    )
    return Result(
        args,
        report.status,
        stdout,
        stderr,
        [each for each in ranks if each.job == report.job],
        [each for each in ranks if each.job != report.job],
        report.failures,
        report.job,
        report.started,
        report.ended,
        report.restarts,
    )


def _cause(result: Result[Any]) -> str:
    failure = result.failures[0]
    hosts = fold(sorted(failure.hosts))
    who = f"rank{'s' * (len(failure.ranks) > 1)} {fold_numbers(sorted(failure.ranks))} on {hosts}"
    by_signal = signal.strsignal(failure.signal) if failure.signal else ""
    what = {
        "exit": f": {who} exited",
        "signal": f": {who} got signal {failure.signal} ({by_signal})",
        "abort": f": {who} aborted it",
        "unfinalized": f": {who} exited without calling MPI_Finalize",
        "deserted": f": {who} exited",
        "start": f" on {hosts}",
        "node": f" on {hosts}",
        "interrupt": f": it was interrupted ({by_signal})",
    }.get(failure.kind, "")
    message = f"The job failed with status {result.returncode}{what}. {failure.detail}".rstrip()
    if last := failure.tail.decode(errors="replace").strip().rpartition("\n")[2]:
        message += f" Its last line on stderr was {last[-300:]!r}."
    return message
