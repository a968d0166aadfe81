"""One job's passage through one daemon: messages are copied going down, and merged going up.

Its members are the children that have ranks of the job at or below them, and the job's ranks on
this very node, which look like one more child. There is no I/O here.
"""

from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Protocol

from pyrun.orted.tree.broadcast import broadcast
from pyrun.protocol import tree
from pyrun.protocol.notices import Note, merge_notes
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, NodeExits, merge_failures

if TYPE_CHECKING:
    from pyrun.protocol.crash import Reason


class Member(Protocol):
    def send(self, message: Record, /) -> None: ...


class Reduction:
    def __init__(
        self,
        job: int,
        attempt: int,
        members: Collection[Member],
        readers: Collection[Member],
        up: Callable[[Record], None],
        window: int,
    ) -> None:
        """`readers` are the members with a rank that gets stdin."""
        self.attempt = attempt
        self._launch = job, attempt
        self._members = list(members)
        self._readers = list(readers)
        self._up = up
        # Who has yet to say each of the things that are said once, in the order they are said in.
        self._owing: dict[type[Record], set[Member]] = {
            kind: set(members) for kind in (tree.Started, tree.Ended, tree.OutputEnded)
        }
        self._failures: list[Failure] = []
        self._exits: list[NodeExits] = []
        self._notes: list[Note] = []
        self._reasons: list[Reason] = []
        self._told: set[object] = set()
        self._rounds: dict[tuple[str, int], list[bytes]] = {}
        self._taking: set[Member] = set()
        self._output: deque[tuple[Member, tree.Output]] = deque()
        self._credit = window
        self._earned: dict[Member, int] = {}
        self._stored: dict[Member, int] = {}

    def down(self, message: tree.JobMessage) -> None:
        if isinstance(message, tree.Credit):
            self._credit += message.size
            self._pass_on()
            return
        members = self._members
        if isinstance(message, tree.Stdin):
            members, self._taking = self._readers, set(self._readers)
            if not members:
                self._up(tree.StdinTaken(*self._launch, False))
        elif isinstance(message, tree.Release):
            self._told.discard((message.kind, message.round))
        broadcast(members, message)
        if not self._members:
            self._pass_on()

    def up(self, member: Member, message: tree.JobMessage) -> None:
        match message:
            case tree.Output():
                self._output.append((member, message))
            case tree.Contribution(_, _, kind, number, data):
                gathered = self._rounds.setdefault((kind, number), [])
                gathered.append(data)
                if len(gathered) == len(self._members):
                    self._up(message.replace(data=b"".join(self._rounds.pop((kind, number)))))
            case tree.Waiting(_, _, kind, number):
                self._tell_once((kind, number), message)
            case tree.Failed(_, _, failure):
                # One of each kind: the head may go on after some kinds, and not after others.
                self._tell_once(failure.kind, message)
            case tree.StdinTaken(_, _, wanted):
                self._taken(member, wanted)
            case tree.Stored(_, _, pieces):
                self._note_stored(member, pieces)
            case tree.Printing() | tree.SlowToEnd() | tree.Kept():
                self._up(message)
            case tree.Ended(_, _, failures, exits, notes):
                self._notes += notes
                self._failures += failures
                self._exits += exits
                if message.reasons:
                    from pyrun.protocol.crash import first_reasons

                    self._reasons = first_reasons(self._reasons + message.reasons)
        self._owing.get(type(message), set()).discard(member)
        self._pass_on()

    def drop(self, member: Member) -> None:
        """A child is lost. The head hears of that by itself; we only stop waiting for it."""
        if member in self._members:
            # It stays a member, so that no barrier is released without its ranks.
            for owing in self._owing.values():
                owing.discard(member)
            self._taken(member, False)
            self._pass_on()

    def _tell_once(self, key: object, message: Record) -> None:
        if key not in self._told:
            self._told.add(key)
            self._up(message)

    def _note_stored(self, member: Member, pieces: int) -> None:
        """The slowest member sets the pace."""
        before, self._stored[member] = self._stored.get(member, -1), pieces
        all_are_ready = len(self._stored) == len(self._members)
        if all_are_ready and (least := min(self._stored.values())) > before:
            self._up(tree.Stored(*self._launch, least))

    def _taken(self, member: Member, wanted: bool) -> None:
        if not wanted and member in self._readers:
            self._readers.remove(member)
        if member in self._taking:
            self._taking.remove(member)
            if not self._taking:
                self._up(tree.StdinTaken(*self._launch, bool(self._readers)))

    def _pass_on(self) -> None:
        while self._output and self._credit > 0:
            member, output = self._output.popleft()
            cost = len(output.data) + tree.OUTPUT_COST
            self._credit -= cost
            self._up(output)
            self._earned[member] = earned = self._earned.get(member, 0) + cost
            if earned >= tree.CREDIT_STEP:
                self._earned[member] = 0
                member.send(tree.Credit(*self._launch, earned))
        while self._owing:
            kind, owing = next(iter(self._owing.items()))
            if owing or (kind is tree.OutputEnded and self._output):
                return
            del self._owing[kind]
            if kind is tree.Ended:
                failures, notes = merge_failures(self._failures), merge_notes(self._notes)
                self._up(
                    tree.Ended(*self._launch, failures, self._exits, notes, reasons=self._reasons)
                )
            else:
                self._up(kind(*self._launch))
