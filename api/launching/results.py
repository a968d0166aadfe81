"""What a job that was started from Python comes to."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from pyrun.protocol.errors import PyrunError
from pyrun.protocol.outcome import Attempt, RankOutcome, rank_outcomes
from pyrun.protocol.phrases import headline, last_words
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure
from pyrun.protocol.tree import STDERR, STDOUT

Text = TypeVar("Text", str, bytes)
Piece = tuple[int, int, int, bytes]  # Of output: its job, rank and stream, and the data.


class RankResult(Generic[Text], RankOutcome):
    """What became of one rank, and its output if that was captured."""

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
    started: float | None  # None if it never left the queue.
    ended: float
    restarts: int
    earlier_attempts: "list[Result[Text]]"  # Those that ended in a restart, without their output.
    stacks: list[Any]  # After a time limit or a stall: where the ranks of each job were.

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
    args: list[str], attempts: Sequence[Attempt], output: list[Piece] | None, text: bool
) -> Result[Any]:
    """All but the last attempt ended in a restart. `output` is None if it was not captured."""
    *earlier, (report, maps) = attempts
    pieces: dict[tuple[int, int, int], list[bytes]] = {}
    for job, rank, stream, data in output or ():
        pieces.setdefault((job, rank, stream), []).append(data)

    def joined(parts: list[bytes]) -> Any:
        if output is None:
            return None
        return b"".join(parts).decode(errors="replace") if text else b"".join(parts)

    ranks: list[RankResult[Any]] = []
    for each in rank_outcomes(report, maps):
        own = (joined(pieces.get((each.job, each.rank, stream), [])) for stream in (STDOUT, STDERR))
        ranks.append(RankResult(*each._values(), *own))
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
        report.started if maps else None,
        report.ended,
        report.restarts,
        [build_result(args, [attempt], None, text) for attempt in earlier],
        report.stacks,
    )


def _cause(result: Result[Any]) -> str:
    failure = result.failures[0]
    what = headline(failure, result.job).replace("The job", "it", 1)
    message = f"The job failed with status {result.returncode}{': ' * bool(what)}{what}."
    message = f"{message} {failure.detail}".rstrip()
    last = last_words(failure)
    if reason := failure.reason:
        message += f" Rank {reason.rank} wrote to {reason.stream}: {last[:300]!r}."
    elif last:
        message += f" Its last line on stderr was {last[-300:]!r}."
    return message
