"""Remote calls to a daemon, for code that is written once and used with and without asyncio.

Such code is a class of coroutines that await nothing but an `Rpc`. On a `BlockingRpc` they never
suspend, so `blocking` makes plain methods of them, with no event loop. See also aio_link.py.
"""

import _thread
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pyrun.protocol.calls import Call, Cancel, Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, UsageError
from pyrun.protocol.record import Record

A = TypeVar("A")
T = TypeVar("T")
P = ParamSpec("P")

_FOR_EVER = 1e6  # Seconds. The kernel's timers cannot count much further.


class Pending:
    """A call that has been sent, and those of its replies that nobody has taken yet."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.replies: deque[Reply] = deque()
        self.wake: Callable[[], object] | None = None  # Set while somebody waits.


class Rpc:
    """Calls on behalf of a rank, or with no job and rank, of a client of the head."""

    def __init__(self, job: int | None, rank: int | None) -> None:
        self.job, self.rank = job, rank
        self._ids = itertools.count(1)
        self._open: dict[int, Pending] = {}

    async def ask(self, request: Record) -> Any:
        """The value of a call's one reply; a refusal is raised."""
        pending = await self.start(request)
        try:
            return value_of(await self.reply(pending, None))
        finally:
            self.cancel(pending)

    async def start(self, request: Record) -> Pending:
        await self._connect()
        pending = Pending(next(self._ids))
        self._open[pending.id] = pending
        try:
            self._send(Call(pending.id, request, self.job, self.rank))
        except BaseException:
            self._open.pop(pending.id, None)
            raise
        return pending

    async def reply(self, pending: Pending, timeout: float | None) -> Reply | None:
        """The call's next reply; None if the time runs out, or the call is over."""
        raise NotImplementedError

    def tell(self, request: Record) -> None:
        """Sends a request that has no reply. It follows up on a call, so there is a connection."""
        self._send_quietly(Call(0, request, self.job, self.rank))

    def cancel(self, pending: Pending) -> None:
        if self._open.pop(pending.id, None):
            self._send_quietly(Cancel(pending.id))
            if wake := pending.wake:
                wake()

    def is_open(self, pending: Pending) -> bool:
        return pending.id in self._open

    async def _connect(self) -> None:
        raise NotImplementedError

    def _send(self, message: Record) -> None:
        raise NotImplementedError

    def _send_quietly(self, message: Record) -> None:
        try:
            self._send(message)
        except DisconnectedError:  # Whoever next waits for an answer is told.
            pass

    def _arrive(self, reply: Record) -> None:
        if isinstance(reply, Reply) and (pending := self._open.get(reply.id)):
            pending.replies.append(reply)
            if not reply.more:
                self._open.pop(reply.id, None)
            if wake := pending.wake:
                wake()


class BlockingRpc(Rpc):
    """Threads may share it: one of those that wait reads for all. A forked child connects anew.

    A signal handler may run while its own thread is halfway through a read or a write, which
    cannot go on until the handler returns. So the handler's calls get a second connection.
    """

    def __init__(
        self, connect: Callable[[], Channel], job: int | None = None, rank: int | None = None
    ) -> None:
        super().__init__(job, rank)
        self._make_channel = connect
        self._channel: Channel | None = None
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._connecting = _thread.allocate_lock()
        self._reading = _thread.allocate_lock()
        self._sleepers: set[Callable[[], None]] = set()
        self._inside: set[int] = set()  # The threads that are starting a call, or waiting.
        self._for_handlers: BlockingRpc | None = None

    def connect(self) -> None:
        """The first call does this by itself."""
        if self._pid != os.getpid():
            if self._channel:
                self._channel.connection.close()  # Only our copy: the parent still uses it.
            self._channel, self._open = None, {}
            self._begin()
        if self._channel is None:
            with self._connecting:
                self._channel = self._channel or self._make_channel()

    def close(self) -> None:
        if self._channel and self._pid == os.getpid():
            self._channel.close()

    def __del__(self) -> None:  # A rank never closes it, and that is no cause for a warning.
        if self._channel:
            self._channel.connection.close()

    async def ask(self, request: Record) -> Any:
        if self._is_interrupted() and self._channel:
            if self._for_handlers is None:
                self._for_handlers = BlockingRpc(self._make_channel, self.job, self.rank)
            return await self._for_handlers.ask(request)
        return await super().ask(request)

    async def start(self, request: Record) -> Pending:
        thread = self._check_thread()
        try:
            self._inside.add(thread)
            return await super().start(request)
        finally:
            self._inside.discard(thread)

    async def reply(self, pending: Pending, timeout: float | None) -> Reply | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        thread = self._check_thread()
        try:
            self._inside.add(thread)
            while self.is_open(pending) and not pending.replies:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                if not self._read_or_sleep(pending, left):
                    break
        finally:
            self._inside.discard(thread)
        return pending.replies.popleft() if pending.replies else None

    def _is_interrupted(self) -> bool:
        return _thread.get_ident() in self._inside and self._pid == os.getpid()

    def _check_thread(self) -> int:
        if self._pid != os.getpid():
            self.connect()  # Or the child would read its parent's replies.
        if self._is_interrupted():
            raise UsageError(
                "A signal handler cannot make this call while it interrupts another of pyrun's.",
                "Set a flag in the handler, and make the call outside it.",
            )
        return _thread.get_ident()

    def _read_or_sleep(self, pending: Pending, timeout: float | None) -> bool:
        """Whether anything happened in time."""
        if not self._reading.acquire(blocking=False):
            return self._sleep(pending, timeout)
        try:
            if pending.replies:  # The thread that read before us has just brought it.
                return True
            assert self._channel
            if timeout is None and not self._sleepers:
                self._channel.linger()
            message = self._channel.receive(timeout)
            if message is not None:
                self._arrive(message)
            return message is not None
        finally:
            self._reading.release()
            for wake in list(self._sleepers):
                wake()

    def _sleep(self, pending: Pending, timeout: float | None) -> bool:
        from queue import Empty, SimpleQueue  # Only programs with threads come here.

        bell: SimpleQueue[None] = SimpleQueue()

        def wake() -> None:
            bell.put(None)

        self._sleepers.add(wake)
        try:
            if self._reading.locked() and not pending.replies:
                bell.get(timeout=timeout)
        except Empty:
            return False
        finally:
            self._sleepers.discard(wake)
        return True

    async def _connect(self) -> None:
        self.connect()

    def _send(self, message: Record) -> None:
        if self._channel and self._pid == os.getpid():
            self._channel.send(message)


def value_of(reply: Reply | None) -> Any:
    if reply is None:
        raise DisconnectedError("The call was cancelled.")
    if reply.refusal:
        raise reply.refusal.error()
    return reply.value


def seconds(timeout: float | None) -> float | None:
    """A user's timeout, checked. One that has already run out is 0."""
    if timeout is None:
        return None
    if not hasattr(timeout, "__float__") or timeout != timeout:
        raise UsageError(f"A timeout is a number of seconds or None, not {timeout!r:.80}.")
    return None if timeout > _FOR_EVER else max(0.0, float(timeout))


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits only a BlockingRpc."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking call was suspended")


class Blocking(Generic[A]):
    """The blocking form of a class of coroutines."""

    def __init__(self, twin: A) -> None:
        self._twin = twin


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    @wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **named: P.kwargs) -> T:
        return finish(method(self._twin, *args, **named))

    return call
