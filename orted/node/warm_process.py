"""The daemon's end of one warm process (inside/warm/): its messages, and what its imports print."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from pyrun.orted.inside import orders
from pyrun.orted.node.output import open_terminal
from pyrun.orted.node.shepherds import ShepherdHandle, ShepherdPool

_MAX_PRINTED = 1 << 20  # Of each stream, from its end.


class WarmHandle:
    """It starts as inside/warm/becoming.py, with streams of the kinds that ranks will have."""

    def __init__(self, shepherds: ShepherdPool, *terminals: tuple[int, int] | None) -> None:
        self.left = ""  # In words, the modules that each rank must import itself.
        self.handled: list[int] = []  # The signals for which its imports have set handlers.
        self.printed_by_imports: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._answers: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        self._printed = bytearray(), bytearray()
        self._streams: dict[int, bytearray] = {}
        theirs = []
        try:
            reading, writing = os.pipe()
            os.close(writing)
            theirs.append(reading)
            for text, size in zip(self._printed, terminals, strict=True):
                reading, writing = _open_stream(size)
                theirs.append(writing)
                self._streams[reading] = text
                os.set_blocking(reading, False)
                self._loop.add_reader(reading, self._read, reading)
            self._process = shepherds.own(ShepherdHandle.start("warm.becoming", theirs))
        except BaseException:
            self._close_streams()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self._process.on_message = self._answers.put_nowait
        self._process.gone.add_done_callback(lambda _: self._close_streams())

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.alive

    @property
    def printed(self) -> list[bytes]:
        """On stdout and on stderr."""
        for descriptor in list(self._streams):
            self._read(descriptor)
        return list(map(bytes, self._printed))

    def send(self, *message: object, descriptors: Sequence[int] = ()) -> None:
        self._process.wake()
        self._process.send(message, descriptors)

    async def answer(self) -> "orders.Message":
        """Its next message, or ("died",). If we give up waiting, it is killed."""
        try:
            return await self._answers.get()
        except asyncio.CancelledError:
            self._process.kill()
            raise

    def dismiss(self) -> None:
        self._process.dismiss()

    def _read(self, descriptor: int) -> None:
        for _ in range(64):  # A terminal gives 4 kB at a time.
            try:
                data = os.read(descriptor, 1 << 16)
            except BlockingIOError:
                return
            except OSError:  # How a terminal ends.
                data = b""
            if not data:
                self._close(descriptor)
                return
            self._streams[descriptor] += data
            del self._streams[descriptor][:-_MAX_PRINTED]

    def _close(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        os.close(descriptor)
        del self._streams[descriptor]

    def _close_streams(self) -> None:
        for descriptor in list(self._streams):
            self._read(descriptor)
        for descriptor in list(self._streams):
            self._close(descriptor)


def _open_stream(terminal: tuple[int, int] | None) -> tuple[int, int]:
    try:
        return open_terminal(*terminal) if terminal else os.pipe()
    except OSError:  # The machine has no terminal left.
        return os.pipe()
