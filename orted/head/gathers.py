"""Operations among any ranks of any jobs: PMIx's partial fences, connects and groups.

Each PMIx server that has participants sends one share. A whole job's fence does not come here: it
is merged along the tree.
"""

import itertools
from collections import Counter
from collections.abc import Mapping

from pyrun.orted.head.events import Event, EventStream, JobChanged, JobInfo
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.pmix import ONE_UNIVERSE, WILDCARD, Gather, Gathered, Namespace, Proc

_Key = tuple[str, frozenset[Proc]]
_GONE = "A job that takes part in the operation has ended"


class _Round:
    def __init__(self, participants: frozenset[Proc]) -> None:
        self.whole = {name for name, rank in participants if rank == WILDCARD}
        self.named = Counter(name for name, _ in participants)
        self.arrived: Counter[str] = Counter()
        self.jobs: dict[str, Namespace] = {}
        self.data: list[bytes] = []
        self.calls: list[Incoming] = []

    def complete(self) -> bool:
        return len(self.jobs) == len(self.named) and all(
            self.arrived[name] >= (job.map.size if name in self.whole else self.named[name])
            for name, job in self.jobs.items()
        )


class Gathers:
    def __init__(self, jobs: Mapping[int, JobInfo]) -> None:
        self._jobs = jobs
        self._rounds: dict[_Key, _Round] = {}
        self._numbers = itertools.count(1)

    def join(self, share: Gather, call: Incoming) -> None:
        key = share.operation, frozenset(share.participants)
        if key not in self._rounds:
            running = {job.name for job in self._jobs.values() if job.state != "ended"}
            if not running.issuperset(name for name, _ in share.participants):
                raise DisconnectedError(f"{_GONE}, or is in another universe.", ONE_UNIVERSE)
            self._rounds[key] = _Round(key[1])
        current = self._rounds[key]
        for namespace, count in share.shares:
            current.jobs[namespace.name] = namespace
            current.arrived[namespace.name] += count
        current.data.append(share.data)
        current.calls.append(call)
        call.on_cancel = lambda: self._give_up(key)
        if current.complete():
            del self._rounds[key]
            jobs, data = list(current.jobs.values()), b"".join(current.data)
            gathered = Gathered(next(self._numbers), jobs, data)
            for each in current.calls:
                each.reply(gathered)

    def hear(self, event: Event) -> None:
        if isinstance(event, JobChanged) and (job := event.job).state == "ended":
            for key in [key for key, current in self._rounds.items() if job.name in current.named]:
                self._give_up(key)

    def _give_up(self, key: _Key) -> None:
        for call in self._rounds.pop(key).calls:
            call.refuse(DisconnectedError(f"{_GONE}."))


def install(exchange: Exchange, events: EventStream) -> None:
    gathers = Gathers(events.jobs)
    events.subscribe(gathers.hear)
    exchange.handle(Gather, gathers.join)
