"""Subscriptions: who is told of which changes, and how far each of them is behind."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from typing import Any, NamedTuple

from pyrun.orted.head.registry.query import Query
from pyrun.orted.head.registry.store import Change, Owner, Tokens
from pyrun.protocol import values
from pyrun.protocol.errors import LimitError, PyrunError
from pyrun.protocol.registry import WINDOW

NOTICE_OVERHEAD = 48  # What a queued notice counts for besides its bytes.


class Delivery(NamedTuple):
    """For the service to send."""

    subscription: int
    notices: list[bytes]
    last: bool = False
    error: PyrunError | None = None  # Why it is the last, if that is not in the nature of things.


class Subscription:
    def __init__(
        self,
        id: int,
        owner: Owner,
        segment: str,
        queries: list[Query],
        kinds: Iterable[str],
        trigger: str | None,
    ) -> None:
        self.id = id
        self.owner = owner
        self.segment = segment
        self.queries = queries  # One, unless they are attached to a trigger.
        self.kinds = frozenset(kinds)
        self.trigger = trigger
        self.queue: deque[bytes] = deque()
        self.queued = 0
        self.allowance = 0  # How much of the queue is the snapshot that it asked to begin with.
        self.unacknowledged = 0
        self.confirmed = False  # It has had its first delivery, if only an empty one.
        self.ending = False
        self.error: PyrunError | None = None

    @property
    def topic(self) -> tuple[str | None, str | None]:
        """What it is filed under: its trigger, or a token that all its entries have."""
        return (self.trigger, None) if self.trigger else (None, self.queries[0].anchor)


class Subscriptions:
    def __init__(self, max_backlog: int) -> None:
        self.by_id: dict[int, Subscription] = {}
        self._max_backlog = max_backlog
        self._filed: dict[str, dict[tuple[str | None, str | None], dict[int, Subscription]]] = {}
        self._due: dict[int, Subscription] = {}
        self._ids = count(1)

    def add(
        self,
        owner: Owner,
        segment: str,
        queries: list[Query],
        kinds: Iterable[str] = (),
        trigger: str | None = None,
    ) -> Subscription:
        new = Subscription(next(self._ids), owner, segment, queries, kinds, trigger)
        if new.kinds or trigger:  # Else it is only somebody reading what is there.
            for other in self.of_segment(segment):
                if "subscribed" in other.kinds:
                    self.notify(other, ("subscribed", (), {}, *owner))
        self.by_id[new.id] = self._due[new.id] = new
        self._filed.setdefault(segment, {}).setdefault(new.topic, {})[new.id] = new
        return new

    def remove(self, id: int) -> None:
        """Forgets a subscription, without a word to its subscriber."""
        self._due.pop(id, None)
        if subscription := self.by_id.pop(id, None):
            topics = self._filed[subscription.segment]
            del topics[subscription.topic][id]
            if not topics[subscription.topic]:
                del topics[subscription.topic]
            if not topics:
                del self._filed[subscription.segment]

    def end(self, subscription: Subscription, error: PyrunError | None = None) -> None:
        """Ends a subscription, once it has been sent what is queued."""
        if not subscription.ending:
            subscription.ending, subscription.error = True, error
            self._due[subscription.id] = subscription

    def drop(self, subscription: Subscription, error: PyrunError) -> None:
        subscription.queue.clear()
        subscription.queued = 0
        subscription.ending = False
        self.end(subscription, error)

    def of_segment(self, segment: str) -> list[Subscription]:
        return [one for filed in self._filed.get(segment, {}).values() for one in filed.values()]

    def of_trigger(self, segment: str, name: str) -> list[Subscription]:
        return list(self._filed.get(segment, {}).get((name, None), {}).values())

    def notify(self, subscription: Subscription, notice: Any, snapshot: bool = False) -> None:
        if subscription.ending:
            return
        packed = values.pack(notice)
        subscription.queue.append(packed)
        subscription.queued += len(packed) + NOTICE_OVERHEAD
        self._due[subscription.id] = subscription
        if snapshot:
            subscription.allowance = subscription.queued
        elif subscription.queued - subscription.allowance > self._max_backlog:
            error = LimitError(
                f"The subscription to {subscription.segment!r} was dropped: "
                f"it fell more than {self._max_backlog:,} bytes of events behind.",
                "Read it more often, or narrow it; subscribe with existing=True to catch up.",
            )
            self.drop(subscription, error)

    def tell_of(self, changes: list[Change], author: Owner) -> None:
        if not self._filed:
            return
        for (entry, _), group in groupby(changes, lambda change: (change[0], change[4])):
            if subscribers := list(self._interested(entry.segment.name, entry.tokens)):
                for kind, changed in _by_kind(group).items():
                    for subscription in subscribers:
                        wanted = subscription.queries[0].wants_key
                        told = {key: value for key, value in changed.items() if wanted(key)}
                        if told and kind in subscription.kinds:
                            self.notify(subscription, (kind, entry.tokens, told, *author))

    def _interested(self, segment: str, tokens: Tokens) -> Iterator[Subscription]:
        if topics := self._filed.get(segment):
            for anchor in (None, *tokens):
                for subscription in topics.get((None, anchor), {}).values():
                    if subscription.queries[0].wants_tokens(tokens):
                        yield subscription

    def acknowledge(self, id: int, size: int) -> None:
        if subscription := self.by_id.get(id):
            subscription.unacknowledged = max(0, subscription.unacknowledged - size)
            self._due[id] = subscription

    def deliveries(self) -> list[Delivery]:
        """What can be sent now."""
        deliveries = []
        while self._due:
            id, subscription = self._due.popitem()
            notices = []
            while subscription.queue and subscription.unacknowledged < WINDOW:
                notices.append(notice := subscription.queue.popleft())
                subscription.unacknowledged += len(notice)
                subscription.queued -= len(notice) + NOTICE_OVERHEAD
                subscription.allowance = max(
                    0, subscription.allowance - len(notice) - NOTICE_OVERHEAD
                )
            last = subscription.ending and not subscription.queue
            if last:
                self.remove(id)
            if notices or last or not subscription.confirmed:
                subscription.confirmed = True
                deliveries.append(Delivery(id, notices, last, subscription.error if last else None))
        return deliveries


def _by_kind(changes: Iterable[Change]) -> dict[str, dict[str, bytes]]:
    kinds: dict[str, dict[str, bytes]] = {}
    for _, key, old, new, _ in changes:
        if new is not None:
            kinds.setdefault("changed" if old else "added", {})[key] = new[0]
        elif old is not None:
            kinds.setdefault("deleted", {})[key] = old[0]
    return kinds
