"""Passing our stdin on, from a thread, one piece for each that the head asks for."""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from pyrun.protocol.client import STDIN_CHUNK

_BACKGROUND_POLL = 0.2  # Nothing tells a running process that `fg` has brought it forward.


class StdinPump:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._wanted = threading.Semaphore(0)
        self._thread: threading.Thread | None = None

    def want(self) -> None:
        self._wanted.release()
        if not self._thread:
            self._thread = threading.Thread(target=self._pump, name="stdin", daemon=True)
            self._thread.start()

    def _pump(self) -> None:
        # With SIGTTIN blocked, reading the terminal from the background fails instead of stopping.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
        while self._wanted.acquire():
            self._send(_read())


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
