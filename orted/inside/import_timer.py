"""Tells the daemon when a rank has spent long on imports. rank_hook.py loads it in one of many."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONG = 2.0  # Seconds,
_MANY = 400  # and modules: with fewer, it is the machine that is slow.
_PAUSE = 0.5  # A longer time between two imports is the program's own work.


class ImportTimer:
    """A finder that finds nothing."""

    def __init__(self, tell: Callable[[], None]) -> None:
        self._tell: Callable[[], None] | None = tell
        self._last = time.monotonic()
        self._seconds = 0.0
        self._modules = 0

    def find_spec(self, *_: object, **__: object) -> None:
        if not self._tell:
            return
        before, self._last = self._last, time.monotonic()
        if self._last - before < _PAUSE:
            self._seconds += self._last - before
        self._modules += 1
        if self._seconds > _LONG and self._modules > _MANY:
            tell, self._tell = self._tell, None
            tell()
