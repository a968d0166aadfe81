"""Passing our stdin on, from a thread, one piece for each that the head asks for."""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from pyrun.client.children import start_thread
from pyrun.protocol.client import STDIN_CHUNK

_BACKGROUND_POLL = 0.2  # Nothing tells a running process that `fg` has brought it forward.


class StdinPump:
    def __init__(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        self._wanted = threading.Semaphore(0)
        self._started = self._reading = False
        self._next: bytes | None = None

    def take(self) -> bytes | None:
        """The next piece, which is empty at the end. After None, `on_ready` says when to retry."""
        if (piece := self._next) is not None:
            if piece:
                self._next, self._reading = None, False
        elif not self._reading:
            self._reading = True
            self._wanted.release()
            if not self._started:
                start_thread(self._pump, "stdin")
                self._started = True
        return piece

    def _pump(self) -> None:
        # With SIGTTIN blocked, reading the terminal from the background fails instead of stopping.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
        while self._wanted.acquire():
            self._next = _read()
            self._on_ready()


def _read() -> bytes:
    while True:
        try:
            return os.read(0, STDIN_CHUNK)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""  # Open for writing only, as under nohup, or hung up.
            time.sleep(_BACKGROUND_POLL)
