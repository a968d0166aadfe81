"""The registry as one machine without I/O: requests in, answers and `deliveries()` out."""

from collections.abc import Callable
from math import inf
from typing import Any

from pyrun.orted.head.registry.commands import Transaction, check_segment, full, owner_for
from pyrun.orted.head.registry.query import Budget, Query, read
from pyrun.orted.head.registry.store import NOBODY, Owner, Store, check_name, identity
from pyrun.orted.head.registry.subscriptions import Delivery, Subscription, Subscriptions
from pyrun.orted.head.registry.triggers import Trigger, Triggers
from pyrun.protocol import values
from pyrun.protocol.errors import DisconnectedError, LimitError, NotFoundError, UsageError
from pyrun.protocol.registry import (
    MAX_BACKLOG,
    MAX_TOTAL_SIZE,
    UNIVERSE_SEGMENT,
    AddTrigger,
    Description,
    SegmentSize,
    Subscribe,
    SubscriptionState,
    WatchTrigger,
    job_segment,
)

MAX_SUBSCRIPTIONS = 100_000


class Registry:
    def __init__(self, max_size: int = MAX_TOTAL_SIZE, max_backlog: int = MAX_BACKLOG) -> None:
        self._max_size = max_size
        self._store = Store()
        self._triggers = Triggers()
        self._subscriptions = Subscriptions(max_backlog)
        self._built_in = {UNIVERSE_SEGMENT}

    # What callers ask.

    def execute(self, caller: Owner, commands: Any) -> list[Any]:
        room = self._max_size - self._triggers.size
        transaction = Transaction(self._store, caller, self._built_in, room, self._max_size)
        try:
            results = transaction.run(commands)
        except BaseException:
            self._store.undo()
            raise
        if deleted := transaction.deleted_segments:
            self._cancel_triggers(lambda one: one.segment in deleted, "its segment was deleted")
        self._commit(caller)
        return results

    def subscribe(self, caller: Owner, request: Subscribe) -> int:
        query = Query(request.query)
        if query.conditions:
            raise UsageError("A subscription selects by tokens and keys, not by values.")
        segment = self._admit_subscriber(request.segment)
        existing = self._store.segments.get(segment) if request.existing else None
        budget = Budget(size=inf)  # It is sent in pieces.
        found = read(query.matches(existing, budget), budget)
        subscription = self._subscriptions.add(caller, segment, [query], request.kinds)
        for entry in found:
            self._subscriptions.notify(subscription, ("added", *entry, *NOBODY), snapshot=True)
        if not request.kinds:
            self._subscriptions.end(subscription)
        return subscription.id

    def watch_trigger(self, caller: Owner, request: WatchTrigger) -> int:
        segment = self._admit_subscriber(request.segment)
        name = check_name("trigger's name", request.name)
        queries = list(map(Query, request.attached))
        subscription = self._subscriptions.add(caller, segment, queries, trigger=name)
        trigger = self._triggers.by_name.get((segment, name))
        if trigger and trigger.holds:
            self._tell_of_firing(subscription, trigger)
        return subscription.id

    def acknowledge(self, subscription: int, size: int) -> None:
        self._subscriptions.acknowledge(subscription, size)

    def unsubscribe(self, subscription: int) -> None:
        self._subscriptions.remove(subscription)

    def add_trigger(self, caller: Owner, request: AddTrigger) -> None:
        segment = check_segment(request.segment, self._built_in)
        trigger = Trigger(request, owner_for(caller, request.lifetime, segment))
        if self.size + trigger.size > self._max_size:
            raise full(self._max_size)
        self._triggers.add(trigger)
        self._evaluate(trigger)

    def cancel_trigger(self, segment: str, name: str) -> None:
        trigger = self._triggers.by_name.get((segment, name))
        if trigger is None:
            raise NotFoundError(f"The segment {segment!r} has no trigger {name!r}.")
        self._cancel_trigger(trigger, "it was cancelled")

    def describe(self, only: str | None = None) -> Description:
        store = self._store
        sizes = {name: SegmentSize(name, 0, 0) for name in self._built_in}
        for name, segment in store.segments.items():
            sizes[name] = SegmentSize(name, len(segment.entries), segment.size)
        triggers = self._triggers.by_name.values()
        return Description(
            self.size,
            self._max_size,
            [sizes[name] for name in sorted(sizes) if only in (None, name)],
            [trigger.state(store) for trigger in triggers if only in (None, trigger.segment)],
            [
                _state_of(subscription)
                for subscription in self._subscriptions.by_id.values()
                if only in (None, subscription.segment)
            ],
        )

    # What the head tells.

    def publish(self, tokens: list[str], state: dict[str, Any] | None) -> None:
        """Brings an entry of the universe's segment up to date, or with None deletes it."""
        entry = self._store.entry(UNIVERSE_SEGMENT, identity(tokens))
        for key in list(entry.cells if state is None else state):
            cell = None if state is None else (values.pack(state[key]), NOBODY)
            if cell != entry.cells.get(key):
                self._store.write(entry, key, cell)
        self._commit(NOBODY)

    def job_began(self, job: int) -> None:
        self._built_in.add(job_segment(job))

    def rank_ended(self, job: int, rank: int) -> None:
        self._release({(job, rank)}, f"rank {rank} of job {job}")

    def job_ended(self, job: int) -> None:
        segment = job_segment(job)
        self._built_in.discard(segment)
        self._cancel_triggers(lambda trigger: trigger.segment == segment, f"job {job} has ended")
        self._store.clear(segment)
        self._release({owner for owner in self._owners() if owner[0] == job}, f"job {job}")
        for subscription in self._subscriptions.of_segment(segment):
            ended = NotFoundError(f"Job {job} has ended, and its segment is gone.")
            self._subscriptions.end(subscription, ended if subscription.trigger else None)

    # What the service asks.

    @property
    def size(self) -> int:
        return self._store.size + self._triggers.size

    def has_values(self, owner: Owner) -> bool:
        return self._store.owns(owner)

    def deliveries(self) -> list[Delivery]:
        return self._subscriptions.deliveries()

    def _admit_subscriber(self, segment: str) -> str:
        if len(self._subscriptions.by_id) >= MAX_SUBSCRIPTIONS:
            raise LimitError(
                f"The registry has its limit of {MAX_SUBSCRIPTIONS:,} subscriptions.",
                "Cancel those that are no longer read.",
            )
        return check_segment(segment, self._built_in)

    def _commit(self, author: Owner) -> None:
        if changes := self._store.commit():
            self._subscriptions.tell_of(changes, author)
            for trigger in self._triggers.touched_by(changes):
                self._evaluate(trigger)

    def _evaluate(self, trigger: Trigger) -> None:
        if trigger.evaluate(self._store):
            for subscription in self._subscriptions.of_trigger(trigger.segment, trigger.name):
                self._tell_of_firing(subscription, trigger)

    def _tell_of_firing(self, subscription: Subscription, trigger: Trigger) -> None:
        segment, budget = self._store.segments.get(trigger.segment), Budget()
        try:
            found = [
                entry
                for query in subscription.queries
                for entry in read(query.matches(segment, budget), budget)
            ]
        except LimitError as error:  # The watcher's fault, not that of whoever counted last.
            self._subscriptions.end(subscription, error)
            return
        self._subscriptions.notify(subscription, (trigger.fired_at, found))
        if trigger.request.once:
            self._subscriptions.end(subscription)

    def _cancel_trigger(self, trigger: Trigger, reason: str) -> None:
        self._triggers.remove(trigger)
        error = NotFoundError(f"The trigger {trigger.name!r} is gone: {reason}.")
        for subscription in self._subscriptions.of_trigger(trigger.segment, trigger.name):
            self._subscriptions.end(subscription, error)

    def _cancel_triggers(self, chosen: Callable[[Trigger], bool], reason: str) -> None:
        for trigger in list(filter(chosen, self._triggers.by_name.values())):
            self._cancel_trigger(trigger, reason)

    def _owners(self) -> set[Owner]:
        return {
            *self._store.owners(),
            *(trigger.owner for trigger in self._triggers.by_name.values()),
            *(subscription.owner for subscription in self._subscriptions.by_id.values()),
        }

    def _release(self, owners: set[Owner], who: str) -> None:
        for subscription in self._subscriptions.by_id.values():
            if subscription.owner in owners:
                error = DisconnectedError(f"The subscription has ended with {who}.")
                self._subscriptions.drop(subscription, error)
        self._cancel_triggers(lambda trigger: trigger.owner in owners, f"{who} has ended")
        for owner in owners:
            self._store.release(owner)
        self._commit(NOBODY)


def _state_of(subscription: Subscription) -> SubscriptionState:
    return SubscriptionState(
        subscription.id,
        subscription.segment,
        subscription.trigger,
        list(map(str, subscription.queries)),
        *subscription.owner,
        subscription.queued + subscription.unacknowledged,
    )
