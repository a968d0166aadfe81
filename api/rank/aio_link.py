"""Remote calls for asyncio programs. See api/rank/link.py."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from pyrun.protocol.calls import Refusal, Reply
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.link import StreamLink
from pyrun.protocol.record import Record
from pyrun.rank.link import Pending, Rpc


class AsyncRpc(Rpc):
    """It belongs to the event loop of its first call, and closes with that loop."""

    def __init__(
        self,
        connect: Callable[[], Awaitable[StreamLink]],
        job: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(job, rank)
        self._make_link = connect
        self._link: StreamLink | None = None
        self._connecting = asyncio.Lock()
        self._closer = self._close_with_the_loop()

    async def connect(self) -> None:
        """The first call does this by itself."""
        async with self._connecting:
            if self._link is None:
                self._link = await self._make_link()
                self._link.on_message = self._arrive
                self._link.on_close = self._fail_calls
                await anext(self._closer)

    def close(self) -> None:
        if self._link:
            self._link.abort("It was closed.")

    async def reply(self, pending: Pending, timeout: float | None) -> Reply | None:
        if self.is_open(pending) and not pending.replies:
            arrived = asyncio.Event()
            pending.wake = arrived.set
            loop = asyncio.get_running_loop()
            timer = None if timeout is None else loop.call_later(timeout, arrived.set)
            try:
                await arrived.wait()
            finally:
                pending.wake = None
                if timer:
                    timer.cancel()
        return pending.replies.popleft() if pending.replies else None

    async def _connect(self) -> None:
        if self._link is None:
            await self.connect()

    def _send(self, message: Record) -> None:
        assert self._link
        if self._link.closed:
            raise self._lost()
        self._link.send(message)

    def _fail_calls(self, reason: str) -> None:
        for id in list(self._open):
            self._arrive(Reply(id, refusal=Refusal.of(self._lost(reason))))

    def _lost(self, reason: str = "") -> DisconnectedError:
        assert self._link
        return DisconnectedError(f"The connection to {self._link.peer} was lost. {reason}".strip())

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        # asyncio.run finishes generators as it ends. A task would do too, but would show up in a
        # program's all_tasks() and be waited for.
        try:
            yield
        finally:
            self.close()
