"""Keeps the event loop turning between a rank's calls, where that pays: protocol/lingering.py."""

import asyncio
import os
import time

from pyrun.protocol import lingering


class Wakefulness:
    def __init__(self) -> None:
        self._soon = asyncio.get_running_loop().call_soon
        self._lingering = lingering.Lingering()
        self._has_room = len(os.sched_getaffinity(0)) > 1  # Else we would stand in the rank's way.
        self._until: float | None = None

    def called(self) -> None:
        if self._until is not None:
            self._lingering.paid()
        elif self._has_room and self._lingering.is_due():
            self._soon(self._turn)
        else:
            return
        self._until = time.monotonic() + lingering.SECONDS

    def _turn(self) -> None:
        if self._until and time.monotonic() < self._until:
            self._soon(self._turn)
        else:
            self._until = None
            self._lingering.missed()
