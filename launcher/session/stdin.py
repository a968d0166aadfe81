"""Passing our stdin on, from a thread, one piece for each that the head asks for."""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from pyrun.client.children import start_thread
from pyrun.launcher.display.messages import say
from pyrun.launcher.keyboard import KEYBOARD, in_background
from pyrun.protocol.client import STDIN_CHUNK

_BACKGROUND_POLL = 0.2  # Nothing tells a running process that `fg` has brought it forward.


class StdinPump:
    def __init__(self, on_ready: Callable[[], None], caller: int | None = None) -> None:
        """`caller` is the pid of the command, if we are its deputy."""
        self._caller = caller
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
            self._next = _read_typed(self._caller) if os.isatty(0) else _read()
            self._on_ready()


def _read_typed(caller: int | None) -> bytes:
    """It never waits in a read, where it would take the keys that are meant for a debugger."""
    import fcntl

    while fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
        select.select([0], [], [])
        with KEYBOARD:
            if not select.select([0], [], [], 0)[0]:
                continue
            try:
                # The kernel keeps only a terminal's own session from reading it in the background.
                if not (caller and in_background(caller, 0)):
                    return os.read(0, STDIN_CHUNK)
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EAGAIN) or not os.isatty(0):
                    return b""  # It has hung up.
        time.sleep(_BACKGROUND_POLL)
    return b""


def _read() -> bytes:
    while True:
        try:
            return os.read(0, STDIN_CHUNK)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            # It is no failure, for we read ahead, and the job may never want any input.
            if error.errno != errno.EBADF:  # Open for writing only, as under nohup.
                say(f"Cannot read stdin: {error.strerror}. The job's input ends here.")
            return b""
