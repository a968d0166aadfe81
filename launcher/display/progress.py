"""A bar on the terminal, for files that take a while to ship or to fetch."""

import os
import threading
import time
from collections.abc import Callable

from pyrun.launcher.display.messages import STDERR, terminal_width, write_text
from pyrun.protocol.ship import size_text

_FIRST, _NEXT = 0.3, 0.1  # Seconds before the bar appears, and between its changes.
_WIDEST, _NARROWEST = 30, 5


class ProgressBar:
    def __init__(self, make_room: Callable[[], None]) -> None:
        """`make_room` ends a line that a rank has left open."""
        self._make_room = make_room
        self._lock = threading.Lock()  # A transfer's thread draws, and the main one erases.
        self._began: float | None = None
        self._due = 0.0
        self._shown = False
        self._wanted = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"

    def update(self, what: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self._began = None
            self.erase()
        elif self._began is None:
            self._began, self._due = now, now + _FIRST
        elif now >= self._due:
            self._due = now + _NEXT
            self._draw(what, done, total, done / (now - self._began))

    def erase(self, for_good: bool = False) -> None:
        with self._lock:
            self._wanted &= not for_good
            if self._shown:
                self._shown = False
                write_text("\r\x1b[K")

    def _draw(self, what: str, done: int, total: int, rate: float) -> None:
        columns = (terminal_width(STDERR) or 80) - 1  # A line that wraps could not be erased.
        figures = f"{done * 100 // total:2}% of {size_text(total)}, {size_text(rate)}/s"
        width = min(columns - len(f"pyrun: {what} [] 99% of 1000 bytes, 1000 bytes/s"), _WIDEST)
        bar = f"[{'#' * (width * done // total):{width}}] " if width >= _NARROWEST else ""
        with self._lock:
            if self._wanted:
                if not self._shown:
                    self._make_room()
                self._shown = True
                write_text("\r" + f"pyrun: {what} {bar}{figures}"[:columns] + "\x1b[K")
