"""Writing a job's input to those of its ranks on this node that get it.

A single reader gets one piece at a time. Where all ranks get the input, one of them may not read
it, or only after the others. So a rank may fall behind by a backlog before it holds them up.
"""

import asyncio
import os
from collections.abc import Callable

from pyrun.orted.system.scope import Scope

SHARED_BACKLOG = 16 << 20
_PATIENCE = 3.0  # Seconds.


class StdinWriter:
    def __init__(
        self,
        scope: Scope,
        backlog: int,
        on_taken: Callable[[bool], None],
        on_stalled: Callable[[int], None],
    ) -> None:
        """`on_taken` follows each piece, and gets whether any rank would read another.

        `on_stalled` gets the first rank that has a full backlog and reads no more.
        """
        self._scope = scope
        self._backlog = backlog
        self._on_taken = on_taken
        self._on_stalled = on_stalled
        self._loop = asyncio.get_running_loop()
        self._pipes: dict[int, int] = {}  # By rank.
        self._data = bytearray()  # The end of the input so far,
        self._unwritten: dict[int, int] = {}  # and how much of that each rank has yet to get.
        self._behind: set[int] = set()  # Those for which that is more than the backlog.
        self._timer: asyncio.TimerHandle | None = None
        self._busy = self._at_end = self._stalled = False

    def open(self, rank: int) -> int:
        """The end that the rank is to read."""
        theirs, self._pipes[rank] = os.pipe()
        os.set_blocking(self._pipes[rank], False)
        return theirs

    def is_open(self, rank: int) -> bool:
        """Whether more input may come for a rank."""
        return rank in self._pipes

    def write(self, data: bytes) -> None:
        """An empty piece is the end of the input."""
        del self._data[: len(self._data) - max(self._unwritten.values(), default=0)]
        self._data += data
        self._at_end = not data
        for rank, pipe in list(self._pipes.items()):
            if rank in self._unwritten:
                self._unwritten[rank] += len(data)
            elif data:
                self._unwritten[rank] = len(data)
                self._scope.add_writer(pipe, self._write, rank)
            else:
                self.close(rank)
        self._behind = {rank for rank, size in self._unwritten.items() if size > self._backlog}
        if self._behind and self._backlog and not self._stalled:
            self._timer = self._scope.call_later(_PATIENCE, self._stall)
        self._busy = True
        self._report()

    def close(self, rank: int) -> None:
        if rank in self._pipes:
            pipe = self._pipes.pop(rank)
            self._loop.remove_writer(pipe)
            os.close(pipe)
            self._unwritten.pop(rank, None)
            self._behind.discard(rank)
            self._report()

    def close_all(self) -> None:
        for rank in list(self._pipes):
            self.close(rank)
        self._data.clear()

    def _write(self, rank: int) -> None:
        left = self._unwritten[rank]
        try:
            with memoryview(self._data)[-left:] as piece:
                left -= os.write(self._pipes[rank], piece)
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.close(rank)
            return
        self._unwritten[rank] = left
        if not left:
            self._loop.remove_writer(self._pipes[rank])
            del self._unwritten[rank]
            if self._at_end:
                self.close(rank)
        if left <= self._backlog:
            self._behind.discard(rank)
            self._report()

    def _report(self) -> None:
        if self._busy and not self._behind:
            self._busy = False
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._on_taken(bool(self._pipes) and not self._at_end)

    def _stall(self) -> None:
        self._stalled = True
        self._on_stalled(min(self._behind))
