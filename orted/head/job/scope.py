"""A job's scope in the head. Its timers and tasks have names, and its first exception closes it."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from pyrun.orted.system.scope import Scope


class JobScope(Scope):
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        super().__init__(_log)
        self._on_error: Callable[[Exception], None] | None = on_error
        self._named: dict[str, asyncio.TimerHandle | asyncio.Task[None]] = {}

    def run(self, callback: Callable[..., object], *args: Any) -> None:
        """Nothing happens once the scope is closed."""
        if on_error := self._on_error:
            try:
                callback(*args)
            except Exception as error:
                _log(error)
                self.close()
                super().run(on_error, error)

    def after(self, name: str, delay: float, callback: Callable[..., object], *args: Any) -> None:
        """In place of the timer or task of that name, if there is one."""
        self.cancel(name)
        self._named[name] = self.call_later(delay, callback, *args)

    def start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self.cancel(name)
        self._named[name] = self.create_task(work)

    def cancel(self, *names: str) -> None:
        for name in names:
            if pending := self._named.pop(name, None):
                pending.cancel()

    def close(self) -> None:
        self._on_error = None
        self.cancel(*self._named)


def _log(error: Exception) -> None:
    traceback.print_exception(error)
