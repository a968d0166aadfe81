"""The head of a job that has a copy on each node: it admits the copies, and speaks for them.

Every copy is a direct child of a root daemon that has no ranks, the head's own copy included. All
of them together own the job: each hears what a client would, and any may signal it.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count

from pyrun.mappers.mapping import joined_map
from pyrun.orted.head.head import Head
from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.node.daemon import Daemon
from pyrun.protocol import client
from pyrun.protocol.calls import Refusal
from pyrun.protocol.copies import IF_A_TASK_DIED, Arrive, History, Meeting, Seated, Wait
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.link import Link
from pyrun.protocol.membership import Machine
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record

# What the head keeps for the whole job, and so all copies must ask for alike.
_TERMS = {
    "max_restarts": "--max-restarts",
    "timeout": "--timeout",
    "stall_timeout": "--stall-timeout",
    "keep_going": "--keep-going",
    "warning": "--warn-signal",
}


class Member(Record):
    link: Link
    arrival: Arrive


class Rendezvous:
    """It is the job's `Crew` too."""

    def __init__(
        self,
        head: Head,
        root: Daemon,
        own: Arrive,
        on_finished: Callable[[], None],
        turned_away: Callable[[], str],
    ) -> None:
        """`on_finished` is called before any copy hears the result.

        `turned_away` gives the address of the last visitor that lacked the key, or nothing.
        """
        self._turned_away = turned_away
        self._head, self._root, self._own, self._on_finished = head, root, own, on_finished
        meeting = own.meeting
        self.least, self.most = meeting.least, meeting.most
        self.patience, self.last_call = meeting.patience, meeting.last_call
        self._members: dict[str, Member] = {}  # By node.
        self._said: set[str] = set()
        self._visitors: set[str] = set()  # By identity.
        self._hopeless: PyrunError | None = None  # A wrong copy that nobody will replace.
        self._closing = self.finished = False
        head.nodes.open([])
        spec = own.spec.replace(want_steps=True, want_ranks=True)
        self._driver: JobDriver = head.submit(spec, self._tell, lambda: True, crew=self)

    def close(self) -> None:
        """Start no further attempt: the head's own node is leaving."""
        self._closing = True

    # Copies.

    def admit(self, link: Link, first: Record) -> None:
        if not isinstance(first, Arrive) or self._closing or self.finished:
            link.close()
            return
        for member in list(self._members.values()):
            if member.arrival.identity == first.identity:
                if first.identity == self._own.identity:  # It looked for a rival at the endpoint.
                    link.close()
                    return
                member.link.abort("It has lost its link, and come back on another.")
        if answer := self._objection(first):
            link.send(answer)
            link.close()
        else:
            self._seat(link, first)
        self._visitors.add(first.identity)
        # Not before all have come: the others would wait for a head that is gone.
        if self._hopeless and len(self._visitors) >= self.most:
            self._driver.refuse(self._hopeless)

    def _seat(self, link: Link, first: Arrive) -> None:
        wish = first.node.name
        names = (wish if number == 1 else f"{wish}-copy{number}" for number in count(1))
        name = next(name for name in names if name not in self._members)
        self._members[name] = Member(link, first)
        link.send(Seated(name, self._head.create.settings))
        self._root.children.add(name, link)
        link.on_message = partial(self._receive, name, link.on_message)
        link.on_close = partial(self._lose, name, link.on_close)
        full = len(self.present()) >= self.most
        # Copies that share a machine are still nodes of their own.
        machine = Machine(hostname=first.node.machine.hostname)
        self._head.nodes.add([first.node.replace(name=name, machine=machine)])
        if full:
            link.send(Notice(f"The job has its {self.most} nodes. This one waits as a spare."))

    def _objection(self, new: Arrive) -> Refusal | Wait | None:
        own, rank = self._own, new.meeting.node_rank
        here, there = own.node.name, new.node.name
        differences = [
            ("pyrun", own.release, new.release),
            ("--nnodes", own.meeting.nodes, new.meeting.nodes),
            *((flag, getattr(own.spec, k), getattr(new.spec, k)) for k, flag in _TERMS.items()),
        ]
        for what, ours, theirs in differences:
            if ours != theirs:
                ours, theirs = (each or "none" for each in (ours, theirs))
                return self._turn_away(
                    f"The copy on {there} has {what} {theirs}, but the head on {here} has {ours}.",
                    f"Give all copies the same {'release' if what == 'pyrun' else what}.",
                )
        twins = (n for n, m in self._members.items() if _fixed_rank(m.arrival.meeting) == rank)
        if new.meeting.fixed and (twin := next(twins, None)):
            problem = f"Two copies have node rank {rank}: those on {twin} and on {there}."
            remedy = f"Give each copy a --node-rank of its own, from 0 to {self.most - 1}."
            if own.meeting.complete:
                remedy += " Under srun, leave it out."
            if own.spec.may_restart and self._driver.has_launched and rank:
                seconds = self._head.create.settings.heartbeat_timeout
                return Wait(Refusal.of(UsageError(problem, remedy)), seconds)
            return self._turn_away(problem, remedy)
        return None

    def _turn_away(self, problem: str, remedy: str) -> Refusal:
        error = UsageError(problem, remedy)
        if self._own.meeting.complete and self.least == self.most and not self._driver.has_launched:
            self._hopeless = error
        elif problem not in self._said:
            self._said.add(problem)
            self._tell(Notice(f"A copy was turned away. {problem}"))
        return Refusal.of(error)

    def _receive(self, name: str, to_tree: Callable[[Record], None], message: Record) -> None:
        match message:
            case client.Interrupt(_, number, why):
                told = (
                    f"The copy on {name} {why}." if why else f"It was sent to the copy on {name}."
                )
                self._driver.interrupt(number, told)
            case client.Forward(_, number):
                self._driver.note_signal(number)
            case _:
                to_tree(message)

    def _lose(self, name: str, to_tree: Callable[[str], None], reason: str) -> None:
        del self._members[name]
        to_tree(reason)

    def _tell(self, message: Record) -> None:
        if isinstance(message, client.Finished):
            self.finished = True
            self._on_finished()
        for member in self._members.values():
            if member.arrival.spec.want_steps or not isinstance(message, client.Step):
                member.link.send(message)

    # For the roster.

    def present(self) -> list[str]:
        def order(name: str) -> tuple[float, bool, str]:
            arrival = self._members[name].arrival
            rank = arrival.meeting.node_rank
            return math.inf if rank is None else rank, arrival.identity != self._own.identity, name

        ready = filter(self._head.nodes.is_ready, self._members)
        return [] if self._closing else sorted(ready, key=order)

    def missing(self) -> str:
        meeting = self._own.meeting
        ranks = [_fixed_rank(self._members[name].arrival.meeting) for name in self.present()]
        where = f"The copies meet at {meeting.endpoint}"
        where += f", as {meeting.source} say." if meeting.source else "."
        if address := self._turned_away():  # It may as well have been a platform's probe.
            where += (
                f" A connection from {address} was turned away. If that was a copy, it has another"
                " secret (PYRUN_SECRET) or --rdzv-id."
            )
        where += f" {IF_A_TASK_DIED}" * meeting.complete
        if None in ranks or not (absent := sorted({*range(self.most)}.difference(ranks))):
            return where
        return f"Missing: node rank{'s' * (len(absent) > 1)} {fold_numbers(absent)}. {where}"

    def seats(self) -> Mapping[str, int]:
        last = self.history().attempt
        told = {name: member.arrival.history for name, member in self._members.items()}
        return {n: h.seat for n, h in told.items() if h.seat is not None and h.attempt == last}

    def history(self) -> History:
        told = (member.arrival.history for member in self._members.values())
        return max(told, key=lambda each: (each.attempt, each.restarts), default=History())

    def map_on(self, hosts: list[str]) -> JobMap:
        """Where node ranks are fixed and all are needed, they alone give the order."""
        arrivals = {name: self._members[name].arrival for name in hosts}
        for name, arrival in arrivals.items():
            if arrival.refusal:
                error = arrival.refusal.error()
                raise type(error)(f"The copy on {name} cannot run. {error.message}", error.remedy)
        if self.least == self.most and all(each.meeting.fixed for each in arrivals.values()):
            hosts = sorted(hosts, key=lambda name: arrivals[name].meeting.node_rank or 0)
        return joined_map({name: arrivals[name].layout for name in hosts})


def _fixed_rank(meeting: Meeting) -> int | None:
    return meeting.node_rank if meeting.fixed else None
