"""Where a job's ranks are. Ranks in the same place are one group, merged on the way up the tree."""

from collections.abc import Iterable
from typing import Literal

from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record

TIME_LIMIT = 12.0  # Seconds for a whole job, whatever its size and the state of its nodes.
_MOST_IN_FULL = 256  # Groups. Further ones keep only their innermost call, to bound the message.

Tool = Literal["py-spy", "faulthandler", "eu-stack", "gdb"]


class Frame(Record):
    function: str
    file: str = ""  # Of the source; or the library, if there is no line.
    line: int = 0
    source: str = ""  # The text of that line.


class StackGroup(Record):
    """Ranks whose main threads have the same stack; or, with no stack, the same state."""

    ranks: list[int]  # In order.
    hosts: list[str]  # That of the first rank first.
    pid: int  # Of the first rank's process that was looked at, which may be a wrapper's child.
    program: str
    states: list[str]  # All that occur: "running", "sleeping", "exited with status 0", ...
    tool: Tool | None = None
    frames: list[Frame] = []  # The outermost call first.
    threads: list[list[Frame]] = []  # The first rank's other Python threads, each stack once.
    note: str = ""  # Why there is no stack or no better one, and the remedy.


class Wait(Record):
    """A barrier, or MPI_Init, that some ranks wait in."""

    place: str
    absent: list[int]  # The ranks that have not come, in order,
    hosts: list[str]  # and their hosts.
    exact: bool = True  # A PMIx library tells only when all ranks of its node have come.


class Stacks(Record):
    job: int
    size: int
    groups: list[StackGroup] = []  # The largest first.
    waits: list[Wait] = []
    silent: list[str] = []  # Nodes of the job that did not answer.


class GetStacks(Record):
    """Client to head. Answered with Stacks within TIME_LIMIT."""

    job: int


class TakeStacks(Record):
    """To a daemon, for itself and all below it. Answered with Stacks."""

    job: int
    map: JobMap
    time_left: float


def merge_stacks(job: int, size: int, pieces: Iterable[Stacks]) -> Stacks:
    alike: dict[object, list[StackGroup]] = {}
    places: dict[str, list[Wait]] = {}
    silent: list[str] = []
    for piece in pieces:
        for group in piece.groups:
            # A rank that polls is running one moment and asleep the next, in the same place.
            where: object = tuple(map(_place, group.frames)) or (group.program, *group.states)
            alike.setdefault((where, group.note), []).append(group)
        for wait in piece.waits:
            places.setdefault(wait.place, []).append(wait)
        silent += piece.silent
    groups = sorted(map(_join, alike.values()), key=lambda each: (-len(each.ranks), each.ranks[0]))
    groups[_MOST_IN_FULL:] = [
        group.replace(frames=group.frames[-1:], threads=[]) for group in groups[_MOST_IN_FULL:]
    ]
    waits = [
        Wait(
            place,
            sorted(rank for wait in parts for rank in wait.absent),
            [host for wait in parts for host in wait.hosts],
            all(wait.exact for wait in parts),
        )
        for place, parts in places.items()
    ]
    return Stacks(job, size, groups, waits, silent)


def _place(frame: Frame) -> tuple[str, int | str]:
    """The tools agree on a line, but not on what its function is called."""
    return frame.file, frame.line or frame.function


def _join(groups: list[StackGroup]) -> StackGroup:
    groups.sort(key=lambda group: group.ranks[0])
    return groups[0].replace(
        ranks=sorted(rank for group in groups for rank in group.ranks),
        hosts=list(dict.fromkeys(host for group in groups for host in group.hosts)),
        states=sorted({state for group in groups for state in group.states}),
    )
