"""Subscriptions as their readers see them: events or firings, in order, at the reader's pace."""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pyrun.protocol import values as codec
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import NotFoundError, PyrunError, WaitTimeoutError
from pyrun.protocol.record import Record
from pyrun.protocol.registry import WINDOW, Acknowledge, EventKind, Notices
from pyrun.rank.compound import Entry, entries, unpacked
from pyrun.rank.link import Blocking, Pending, Rpc, finish, seconds, value_of

T = TypeVar("T")

# A thread that is reading the socket cannot be woken by another that cancels, so it looks up.
_LOOK_UP = 1.0


class Event(NamedTuple):
    kind: EventKind
    tokens: list[str]
    values: dict[str, Any]  # The keys concerned; for "deleted", with their last values.
    job: int | None  # Who did it: None for the head, a client, or what was there before.
    rank: int | None


class Firing(NamedTuple):
    counts: list[int]  # In the order of the trigger's counters.
    entries: list[Entry]  # What the attached queries found.


def event(notice: list[Any]) -> Event:
    kind, tokens, packed, job, rank = notice
    return Event(kind, tokens, unpacked(packed), job, rank)


def firing(notice: list[Any]) -> Firing:
    counts, found = notice
    return Firing(counts, entries(found))


class AsyncSubscription(Generic[T]):
    """Iterate over it, or call `receive`. Leaving a `with` block cancels it."""

    def __init__(
        self, rpc: Rpc, pending: Pending, subject: str, decode: Callable[[list[Any]], T]
    ) -> None:
        self._rpc = rpc
        self._pending = pending
        self._subject = subject
        self._decode = decode
        self._id = 0
        self._notices: deque[bytes] = deque()
        self._unacknowledged = 0
        self._error: PyrunError | None = None

    @classmethod
    async def _open(
        cls, rpc: Rpc, request: Record, subject: str, decode: Callable[[list[Any]], T]
    ) -> Self:
        subscription = cls(rpc, await rpc.start(request), subject, decode)
        try:
            subscription._take_in(await rpc.reply(subscription._pending, None))
        except BaseException:
            subscription.cancel()
            raise
        return subscription

    async def receive(self, timeout: float | None = None) -> T:
        """The next one. Raises WaitTimeoutError, or NotFoundError if the subscription is over."""
        found = await self._next(seconds(timeout))
        if found is None:
            raise NotFoundError(f"The subscription to {self._subject} is over.")
        return found

    def cancel(self) -> None:
        self._rpc.cancel(self._pending)
        self._pending.replies.clear()
        self._notices.clear()

    async def _next(self, timeout: float | None) -> T | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._notices:
            if self._error:
                raise self._error
            if not self._rpc.is_open(self._pending) and not self._pending.replies:
                return None
            left = max(0.0, deadline - time.monotonic())
            if reply := await self._rpc.reply(self._pending, min(left, _LOOK_UP)):
                self._take_in(reply)
            elif not left:
                raise WaitTimeoutError(f"Nothing came of {self._subject} within {timeout:g} s.")
        notice = self._notices.popleft()
        self._unacknowledged += len(notice)
        if self._unacknowledged >= WINDOW // 2:
            self._rpc.tell(Acknowledge(self._id, self._unacknowledged))
            self._unacknowledged = 0
        return self._decode(codec.unpack(notice))

    def _take_in(self, reply: Reply | None) -> None:
        try:
            notices: Notices = value_of(reply)
        except PyrunError as error:
            self._error = error
            raise
        self._id = notices.subscription
        self._notices += notices.notices

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        found = await self._next(None)
        if found is None:
            raise StopAsyncIteration
        return found

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class Subscription(Blocking[AsyncSubscription[T]]):
    """Iterate over it, or call `receive`. Leaving a `with` block cancels it."""

    def receive(self, timeout: float | None = None) -> T:
        """The next one. Raises WaitTimeoutError, or NotFoundError if the subscription is over."""
        return finish(self._twin.receive(timeout))

    def cancel(self) -> None:
        self._twin.cancel()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        found = finish(self._twin._next(None))
        if found is None:
            raise StopIteration
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
