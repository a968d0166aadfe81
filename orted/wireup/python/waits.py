"""Calls that wait for something, each until it is answered, cancelled or out of time."""

import asyncio
from typing import Generic, TypeVar

from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.errors import PyrunError

T = TypeVar("T")


class Waits(Generic[T]):
    def __init__(self) -> None:
        self._waiting: dict[Incoming, tuple[T, asyncio.TimerHandle | None]] = {}

    def add(self, call: Incoming, wish: T, timeout: float | None, late: PyrunError) -> None:
        """Refuses the call with `late` when its time is up, unless it is removed before."""

        def expire() -> None:
            self.remove(call)
            call.refuse(late)

        loop = asyncio.get_running_loop()
        self._waiting[call] = wish, None if timeout is None else loop.call_later(timeout, expire)
        call.on_cancel = lambda: self.remove(call)

    def remove(self, call: Incoming) -> None:
        _, timer = self._waiting.pop(call, (None, None))
        if timer:
            timer.cancel()

    def __len__(self) -> int:
        return len(self._waiting)

    def items(self) -> list[tuple[Incoming, T]]:
        """Oldest first."""
        return [(call, wish) for call, (wish, _) in self._waiting.items()]
