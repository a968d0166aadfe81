"""Calls that may never return, since they touch a user's path, and so a mount that may hang.

Each gets a thread of its own. A pool would fill up with the calls of one job, and stop the others.
"""

import _thread
import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

from pyrun.orted.system.limits import out_of_processes

T = TypeVar("T")
Args = TypeVarTuple("Args")
_thread.stack_size(4 << 20)  # The default is `ulimit -s`, which users set to gigabytes.


async def in_thread(
    function: Callable[[*Args], T], *args: *Args, undo: Callable[[T], object] | None = None
) -> T:
    """If this is cancelled, the call goes on, and `undo` gets its result, in a thread too."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def discard(value: T) -> None:
        if undo:
            with suppress(RuntimeError):
                _thread.start_new_thread(undo, (value,))

    def returned(value: T) -> None:
        if outcome.cancelled():
            discard(value)
        else:
            outcome.set_result(value)

    def raised(error: Exception) -> None:
        if not outcome.cancelled():
            outcome.set_exception(error)

    def call() -> None:
        try:
            report = partial(returned, function(*args))
        except Exception as error:
            report = partial(raised, error)
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(report)

    try:
        _thread.start_new_thread(call, ())
    except RuntimeError:
        raise out_of_processes() from None
    try:
        return await outcome
    except asyncio.CancelledError:
        if not outcome.cancelled() and not outcome.exception():
            discard(outcome.result())
        raise
