"""How a job ended: its failures, and what became of each rank. Times are on the head's clock."""

import struct
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.protocol.crash import Crash
    from pyrun.protocol.crash import Reason as Reason
else:
    Crash = Reason = Record  # Their module is loaded when the first one arrives.

MAX_FAILURES = 64  # Distinct ones that are kept, the earliest first.

FailureKind = Literal[
    "exit",  # Ranks exited with a status other than 0.
    "exception",  # Python ranks raised an exception that nothing caught.
    "signal",  # Ranks were killed by a signal that was not ours.
    "abort",  # A rank asked for the job's end, as MPI_Abort does.
    "unfinalized",  # A rank exited between MPI_Init and MPI_Finalize.
    "unconnected",  # A rank's MPI library did not reach us, and took it for the only rank.
    "deserted",  # A rank exited while others wait for it in a barrier.
    "start",  # A program or its directory is missing, or cannot be used.
    "node",  # A node, its daemon or a helper of the daemon's was lost.
    "head",  # A copy lost the one that was the head.
    "resize",  # A node joined, so the attempt was ended for a larger one.
    "timeout",
    "stall",
    "interrupt",  # A user ended the job.
    "output",  # The client could not write the job's output, and ended the job.
    "refused",  # It was never launched.
]


class Failure(Record):
    kind: FailureKind
    status: int  # What pyrun exits with, if this is the cause.
    time: float
    job: int = 0
    ranks: list[int] = []  # All that failed in this way; the first of them was the earliest.
    hosts: list[str] = []  # Likewise.
    pid: int = 0  # Of the earliest.
    signal: int = 0
    detail: str = ""  # What the fields above do not tell, in full sentences.
    remedy: str = ""
    tail: bytes = b""  # The end of the earliest rank's stderr; for an exception, its traceback.
    crash: Crash | None = None  # Where the earliest rank was. It is added when its node has ended.
    reason: Reason | None = None  # For a cause whose `tail` gives none.


def merge_failures(failures: Iterable[Failure]) -> list[Failure]:
    """The failures in the order in which they happened, with like ones folded into the earliest."""
    alike: dict[object, list[Failure]] = {}
    failures = sorted(failures, key=lambda failure: failure.time)
    crashed = {
        (each.job, each.kind, rank) for each in failures if each.crash for rank in each.ranks
    }
    for failure in failures:
        crash = failure.crash
        if not crash and failure.ranks and (failure.job, failure.kind, failure.ranks[0]) in crashed:
            continue  # The first news of it.
        place = crash.where if crash else ""
        last_line = b"" if place else failure.tail.rstrip().rpartition(b"\n")[2]
        # Ranks put their own numbers and addresses into otherwise equal messages.
        words = [
            word.translate(None, b"0123456789") for word in last_line.split() if b"0x" not in word
        ]
        key = failure.job, failure.kind, failure.status, failure.detail, place, *words
        alike.setdefault(key, []).append(failure)
    return [
        group[0].replace(
            ranks=list(dict.fromkeys(rank for each in group for rank in each.ranks)),
            hosts=list(dict.fromkeys(host for each in group for host in each.hosts)),
        )
        for group in list(alike.values())[:MAX_FAILURES]
    ]


class RankExit(Record):
    rank: int
    pid: int
    returncode: int  # Negative for a signal.
    stopped: bool  # It was still running when we began to end the job, and had not failed.
    started: float
    ended: float
    peak_memory: int  # Bytes resident, of the largest process that the rank waited for or was.
    cpu: float = 0.0  # Seconds, with those of all that it waited for.


_EXIT = struct.Struct("!IIh?ddQd")


class NodeExits(Record):
    """The exits of one job's ranks on one node, packed: no daemon needs to look at them."""

    job: int
    host: str
    packed: bytes
    usage: Record | None = None  # A usage.NodeFigures, if the job wants them.

    @classmethod
    def of(cls, job: int, host: str, exits: Iterable[RankExit]) -> "NodeExits":
        return cls(job, host, b"".join(_EXIT.pack(*each._values()) for each in exits))

    def exits(self) -> Iterator[RankExit]:
        return (RankExit(*fields) for fields in _EXIT.iter_unpack(self.packed))


class JobResult(Record):
    job: int
    status: int
    size: int = 0
    failures: list[Failure] = []  # The cause first; those of the jobs that it spawned too.
    exits: list[NodeExits] = []  # Of all ranks if asked for, else of those that failed or stopped.
    started: float = 0.0
    ended: float = 0.0
    restarts: int = 0
    stacks: list[Record] = []  # After a time limit or a stall, a stacks.Stacks for each job.
    notes: list[Note] = []
