"""Who is in the universe. Events in, actions out; no I/O and no clock. `Nodes` carries them out.

    (unknown), EXPECTED or LOST --joins--> JOINING --its topology is in--> READY
    JOINING or READY --got SIGTERM--> LEAVING
    any of those --its link is lost--> LOST, or EXPECTED if only its parent's was: it will rejoin

Jobs are offered a node only while it is READY. Topologies are not asked for until a job needs one;
before that, a node that joins is READY at once.
"""

from enum import Enum

from pyrun.protocol.record import Record


class NodeState(Enum):
    EXPECTED = "expected"
    JOINING = "joining"
    READY = "ready"
    LEAVING = "leaving"
    LOST = "lost"


class Offer(Record):
    names: list[str]


class Withdraw(Record):
    names: list[str]


class AskTopologies(Record):
    """Answered by `surveyed`. Only one such question is open at a time."""


Action = Offer | Withdraw | AskTopologies
PRESENT = (NodeState.JOINING, NodeState.READY, NodeState.LEAVING)


class Membership:
    def __init__(self) -> None:
        self.states: dict[str, NodeState] = {}
        self.joining = 0
        self._wants_topologies = False
        self._unsurveyed: set[str] = set()
        self._asked: set[str] | None = None

    @property
    def surveying(self) -> bool:
        return self._asked is not None

    def joined(self, names: list[str]) -> list[Action]:
        # The news that a daemon is leaving may overtake its parent's report of its arrival.
        names = [name for name in names if self.states.get(name) not in PRESENT]
        self._unsurveyed.update(names)
        if self._wants_topologies:
            self._set(names, NodeState.JOINING)
            return self._ask()
        self._set(names, NodeState.READY)
        return [Offer(names)]

    def want_topologies(self) -> list[Action]:
        self._wants_topologies = True
        return self._ask()

    def surveyed(self, failed: bool) -> list[Action]:
        """After a failure the nodes serve jobs that need no topology, and are asked again later."""
        asked, self._asked = (self._asked or set()) - self._unsurveyed, None
        ready = [n for n, state in self.states.items() if n in asked and state is NodeState.JOINING]
        self._set(ready, NodeState.READY)
        again = self._ask()
        if failed:
            self._unsurveyed |= {name for name in asked if self.states[name] in PRESENT}
        return [Offer(ready), *again]

    def leaving(self, name: str) -> list[Action]:
        offered = self.states.get(name) is NodeState.READY
        self._set([name], NodeState.LEAVING)
        return [Withdraw([name])] if offered else []

    def lost(self, first: str, below: list[str]) -> list[Action]:
        """The nodes `below` the first were reached through it."""
        offered = [name for name in (first, *below) if self.states.get(name) is NodeState.READY]
        for name in (first, *below):
            if (state := self.states.get(name)) in PRESENT:
                rejoins = name != first and state is not NodeState.LEAVING
                self._set([name], NodeState.EXPECTED if rejoins else NodeState.LOST)
                self._unsurveyed.discard(name)
        return [Withdraw(offered)]

    def _ask(self) -> list[Action]:
        if self.surveying or not self._unsurveyed:
            return []
        self._asked, self._unsurveyed = self._unsurveyed, set()
        return [AskTopologies()]

    def _set(self, names: list[str], state: NodeState) -> None:
        for name in names:
            before, self.states[name] = self.states.get(name), state
            self.joining += (state is NodeState.JOINING) - (before is NodeState.JOINING)
