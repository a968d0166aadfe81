"""A child's standard streams as real pipes.

uvloop's own are sockets, on which a script's `>/dev/stderr` or `</dev/stdin` fails. Its pipe
transports close a descriptor twice, which is not safe beside threads.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

_CHUNK = 1 << 16


class Pipes:
    def __init__(self, on_data: Callable[[int, bytes], None]) -> None:
        """`on_data` gets 1 for stdout or 2 for stderr, and what arrived there."""
        self.drained = asyncio.Event()
        self._on_data = on_data
        self._loop = asyncio.get_running_loop()
        self._ours: dict[int, int] = {}  # Our open ends, by the child's number for the stream.
        self._unwritten = b""
        self._last = False

    async def spawn(
        self, child: asyncio.SubprocessProtocol, argv: Sequence[str], env: Mapping[str, str] | None
    ) -> asyncio.SubprocessTransport:
        with ExitStack() as theirs:
            stdin, stdout, stderr = (self._open(stream, theirs) for stream in range(3))
            transport, _ = await self._loop.subprocess_exec(
                lambda: child, *argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env
            )
        for stream in 1, 2:
            self._loop.add_reader(self._ours[stream], self._read, stream)
        return transport

    def write(self, data: bytes, last: bool = False) -> None:
        """What a child has stopped reading is dropped."""
        self._unwritten += data
        self._last = last
        if 0 in self._ours:
            self._flush()

    def close(self) -> None:
        for stream in list(self._ours):
            self._close(stream)

    def _open(self, stream: int, theirs: ExitStack) -> int:
        reading, writing = os.pipe()
        self._ours[stream], other = (reading, writing) if stream else (writing, reading)
        theirs.callback(os.close, other)
        os.set_blocking(self._ours[stream], False)
        return other

    def _read(self, stream: int) -> None:
        if data := os.read(self._ours[stream], _CHUNK):
            self._on_data(stream, data)
        else:
            self._close(stream)
            if self._ours.keys() <= {0}:
                self.drained.set()

    def _flush(self) -> None:
        stdin = self._ours[0]
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(stdin, self._unwritten) :]
        except BlockingIOError:
            self._loop.add_writer(stdin, self._flush)
        except BrokenPipeError:
            self._close(0)
        else:
            self._loop.remove_writer(stdin)
            if self._last:
                self._close(0)

    def _close(self, stream: int) -> None:
        descriptor = self._ours.pop(stream)
        self._loop.remove_reader(descriptor)
        self._loop.remove_writer(descriptor)
        os.close(descriptor)
