"""A scope: the callbacks and tasks that serve one job, and whose exceptions fail only that job."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec

P = ParamSpec("P")


class Scope:
    """Its methods are the event loop's, but an exception goes to `fail`."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self.fail = fail
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, callback: Callable[..., object], *args: Any) -> None:
        try:
            callback(*args)
        except Exception as error:
            self.fail(error)

    def guard(self, callback: Callable[P, object]) -> Callable[P, None]:
        """For a callback that somebody outside the scope will call."""
        return partial(self.run, callback)

    def call_soon(self, callback: Callable[..., object], *args: Any) -> None:
        self._loop.call_soon(self.run, callback, *args)

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: Any
    ) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self.run, callback, *args)

    def add_reader(self, descriptor: int, callback: Callable[..., object], *args: Any) -> None:
        self._loop.add_reader(descriptor, self.run, callback, *args)

    def add_writer(self, descriptor: int, callback: Callable[..., object], *args: Any) -> None:
        self._loop.add_writer(descriptor, self.run, callback, *args)

    def create_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.run(task.result)
