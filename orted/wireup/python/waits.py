"""Calls that wait for something, each until it is answered, cancelled or out of time."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeVar

from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.errors import PyrunError

T = TypeVar("T", bound=Hashable)


class Waits(Generic[T]):
    def __init__(self) -> None:
        self._waiting: dict[Incoming, tuple[T, asyncio.TimerHandle | None]] = {}
        self._by_wish: dict[T, OrderedDict[Incoming, int]] = {}  # With their places in the queue.
        self._places = count()

    def add(self, call: Incoming, wish: T, timeout: float | None, late: PyrunError) -> None:
        """Refuses the call with `late` when its time is up, unless it is removed before."""

        def expire() -> None:
            self.remove(call)
            call.refuse(late)

        loop = asyncio.get_running_loop()
        self._waiting[call] = wish, None if timeout is None else loop.call_later(timeout, expire)
        self._by_wish.setdefault(wish, OrderedDict())[call] = next(self._places)
        call.on_cancel = lambda: self.remove(call)

    def remove(self, call: Incoming) -> None:
        if call in self._waiting:
            wish, timer = self._waiting.pop(call)
            del self._by_wish[wish][call]
            if not self._by_wish[wish]:
                del self._by_wish[wish]
            if timer:
                timer.cancel()

    def __len__(self) -> int:
        return len(self._waiting)

    def wishes(self) -> list[T]:
        return list(self._by_wish)

    def take_oldest(self, *wishes: T) -> Incoming | None:
        """Removes the call that has waited longest for any of these."""
        firsts = [next(iter(self._by_wish[w].items())) for w in wishes if w in self._by_wish]
        if not firsts:
            return None
        call, _ = min(firsts, key=lambda first: first[1])
        self.remove(call)
        return call
