"""Triggers: named conditions on counters, evaluated after each whole request.

A trigger fires when its condition becomes true, or is true when it is added. One that fires only
once stays until it is cancelled, so that a watcher who comes late is still told.
"""

from pyrun.orted.head.registry.commands import count_in
from pyrun.orted.head.registry.store import Change, Owner, Store, Tokens, check_name, identity
from pyrun.protocol.errors import AlreadyExistsError, UsageError
from pyrun.protocol.registry import AddTrigger, TriggerState

OVERHEAD = 1024  # What a trigger, and each of its counters, counts for in the total size.

Place = tuple[str, Tokens, str]  # Segment, entry and key.


class Trigger:
    def __init__(self, request: AddTrigger, owner: Owner) -> None:
        self.request = request
        self.segment = request.segment
        self.name = check_name("trigger's name", request.name)
        self.owner = owner
        self.places: list[Place] = [
            (request.segment, identity(counter.tokens), check_name("key", counter.key))
            for counter in request.counters
        ]
        self.size = OVERHEAD + sum(
            OVERHEAD + len("".join(tokens)) + len(key) for _, tokens, key in self.places
        )
        self.holds = False
        self.fired = 0
        self.fired_at: list[int | None] = []
        self._compared = [
            index
            for index, counter in enumerate(request.counters)
            if counter.at_least is None and counter.at_most is None
        ]
        if not request.counters or len(self._compared) == 1:
            raise UsageError(
                f"The trigger {self.name!r} has nothing to wait for.",
                "Give a counter at_least or at_most, or give two counters that are to be equal.",
            )

    def counts(self, store: Store) -> list[int | None]:
        counts = []
        for segment, tokens, key in self.places:
            entry = store.find(segment, tokens)
            counts.append(count_in(entry.cells[key][0]) if entry and key in entry.cells else None)
        return counts

    def evaluate(self, store: Store) -> bool:
        """Whether it fires now. Once it has, a trigger that fires once holds for ever."""
        if self.fired and self.request.once:
            return False
        counts, held = self.counts(store), self.holds
        self.holds = len({counts[index] for index in self._compared}) <= 1 and all(
            count is not None
            and (counter.at_least is None or count >= counter.at_least)
            and (counter.at_most is None or count <= counter.at_most)
            for counter, count in zip(self.request.counters, counts, strict=True)
        )
        if held or not self.holds:
            return False
        self.fired += 1
        self.fired_at = counts
        return True

    def state(self, store: Store) -> TriggerState:
        counters, once = self.request.counters, self.request.once
        return TriggerState(
            self.segment, self.name, counters, self.counts(store), once, self.fired, *self.owner
        )


class Triggers:
    def __init__(self) -> None:
        self.by_name: dict[tuple[str, str], Trigger] = {}
        self.size = 0
        self._by_place: dict[Place, dict[Trigger, None]] = {}

    def add(self, trigger: Trigger) -> None:
        if (trigger.segment, trigger.name) in self.by_name:
            raise AlreadyExistsError(
                f"The segment {trigger.segment!r} already has a trigger {trigger.name!r}.",
                "Cancel that one first, or choose another name.",
            )
        self.by_name[trigger.segment, trigger.name] = trigger
        self.size += trigger.size
        for place in trigger.places:
            self._by_place.setdefault(place, {})[trigger] = None

    def remove(self, trigger: Trigger) -> None:
        del self.by_name[trigger.segment, trigger.name]
        self.size -= trigger.size
        for place in set(trigger.places):
            del self._by_place[place][trigger]
            if not self._by_place[place]:
                del self._by_place[place]

    def touched_by(self, changes: list[Change]) -> list[Trigger]:
        touched: dict[Trigger, None] = {}
        if self._by_place:
            for entry, key, _, _, _ in changes:
                touched.update(self._by_place.get((entry.segment.name, entry.tokens, key), ()))
        return list(touched)
