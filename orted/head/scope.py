"""A scope holds all that runs on behalf of one job: its calls, its timers and its tasks.

An exception in any of them is logged, closes the scope, and is handed to the scope's owner. It
never reaches the caller, which may be the link that every job depends on.
"""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any


class Scope:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error: Callable[[Exception], None] | None = on_error
        self._pending: dict[str, asyncio.TimerHandle | asyncio.Task[None]] = {}

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Nothing happens once the scope is closed."""
        if on_error := self._on_error:
            try:
                function(*args)
            except Exception as error:
                traceback.print_exc()
                self.close()
                try:
                    on_error(error)
                except Exception:
                    traceback.print_exc()

    def after(self, name: str, delay: float, function: Callable[..., object], *args: Any) -> None:
        """In place of the timer or task of that name, if there is one."""
        self.cancel(name)
        loop = asyncio.get_running_loop()
        self._pending[name] = loop.call_later(delay, self.call, function, *args)

    def start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self.cancel(name)
        task = self._pending[name] = asyncio.get_running_loop().create_task(work)
        task.add_done_callback(partial(self.call, _check))

    def cancel(self, *names: str) -> None:
        for name in names:
            if pending := self._pending.pop(name, None):
                pending.cancel()

    def close(self) -> None:
        self._on_error = None
        self.cancel(*self._pending)


def _check(task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        task.result()
