"""Writing a job's input to those of its ranks on this node that get it, one piece at a time."""

import asyncio
import os
from collections.abc import Callable


class StdinWriter:
    def __init__(self, on_taken: Callable[[bool], None]) -> None:
        """`on_taken` follows each piece, and gets whether any rank would read another."""
        self._on_taken = on_taken
        self._loop = asyncio.get_running_loop()
        self._pipes: dict[int, int] = {}  # By rank.
        self._unwritten: dict[int, memoryview] = {}
        self._busy = False

    def open(self, rank: int) -> int:
        """The end that the rank is to read."""
        theirs, self._pipes[rank] = os.pipe()
        os.set_blocking(self._pipes[rank], False)
        return theirs

    def write(self, data: bytes) -> None:
        """An empty piece is the end of the input."""
        self._busy = True
        self._unwritten = dict.fromkeys(self._pipes, memoryview(data))
        for rank, pipe in list(self._pipes.items()):
            if data:
                self._loop.add_writer(pipe, self._write, rank)
            else:
                self.close(rank)
        self._report()

    def close(self, rank: int) -> None:
        if rank in self._pipes:
            pipe = self._pipes.pop(rank)
            self._loop.remove_writer(pipe)
            os.close(pipe)
            self._unwritten.pop(rank, None)
            self._report()

    def close_all(self) -> None:
        for rank in list(self._pipes):
            self.close(rank)

    def _write(self, rank: int) -> None:
        try:
            written = os.write(self._pipes[rank], self._unwritten[rank])
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.close(rank)
            return
        self._unwritten[rank] = self._unwritten[rank][written:]
        if not self._unwritten[rank]:
            self._loop.remove_writer(self._pipes[rank])
            del self._unwritten[rank]
            self._report()

    def _report(self) -> None:
        if self._busy and not self._unwritten:
            self._busy = False
            self._on_taken(bool(self._pipes))
