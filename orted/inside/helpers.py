"""What a job's ranks leave running: a `gzip` behind a pipe, an upload, a forgotten server.

Helpers get the grace period to finish. Only one that does not hold a rank's output, and has been
idle for a while, is not waited for. To wait for a disk or for a peer (connections.py) is not to be
idle. Those that are left get SIGTERM, and then a little more time.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from .activity import cpu_time, open_files, state_of, waits_for_disk
from .connections import waiting_for_peers
from .descendants import commands_of, family, send_signal

_IDLE = 2.0
_FIRST_LOOK = 0.05  # Most are gone by then.
_LOOK = 0.25


class Helpers:
    def __init__(self, outputs: set[str], grace: float) -> None:
        """`outputs` are the ranks' stdout and stderr, as the links in /proc/PID/fd name them."""
        self.awaited: list[int] = []
        self.stopped: list[str] = []  # Their commands.
        self._outputs = outputs
        self._deadline = time.monotonic() + grace
        self._next_look = time.monotonic() + _FIRST_LOOK
        self._terminated = False
        self._last_work: dict[int, tuple[int, float]] = {}  # By pid: its CPU time, and since when.

    def expire(self) -> None:
        """The whole job's grace period is over."""
        now = time.monotonic()
        self._deadline = min(self._deadline, now + _IDLE if self._terminated else now)

    def patience(self) -> float:
        """Seconds until the next call is due; 0 if what is left is to be killed."""
        now = time.monotonic()
        if now < self._next_look:
            return self._next_look - now
        self._next_look = now + _LOOK
        living = [pid for pid in family(os.getpid())[1:] if state_of(pid) not in b"ZX"]
        self.awaited = self._worth_waiting_for(living, now)
        # One that forks and exits at once may be missing from the list: look again.
        if now < self._deadline and (self.awaited or not living):
            return _LOOK
        if self._terminated:
            return 0
        self.stopped = commands_of(living)
        for pid in living:
            send_signal(pid, _signal.SIGTERM)
            send_signal(pid, _signal.SIGCONT)
        self._terminated, self._last_work, self._outputs = True, {}, set()
        self._deadline = max(self._deadline, now + _IDLE)
        return _LOOK

    def _worth_waiting_for(self, living: list[int], now: float) -> list[int]:
        files = {pid: open_files(pid) for pid in living}
        if busy := [pid for pid in living if self._works(pid, now) or files[pid] & self._outputs]:
            return busy  # The kernel's tables of sockets are slow to read.
        waiting = waiting_for_peers(files)
        # One whose wait has ended meanwhile has used some CPU time.
        return [pid for pid in living if pid in waiting or self._works(pid, now)]

    def _works(self, pid: int, now: float) -> bool:
        used = cpu_time(pid)
        before, since = self._last_work.get(pid, (-1, now))
        if used != before or waits_for_disk(pid):
            since = now
        self._last_work[pid] = used, since
        return now - since < _IDLE
