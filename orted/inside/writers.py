"""Ranks that are in the middle of writing a file when another rank's failure stops the job.

A signal now would leave half a checkpoint in the place of the last good one. So such a rank gets
its signal once it has stopped writing.
"""

from __future__ import annotations

import time

from .activity import bytes_stored, waits_for_disk, write_positions

_PAUSE = 0.5  # Seconds in which a writer writes this much, and a log does not:
_SOME = 1 << 16


class Writers:
    def __init__(self, groups: dict[int, list[int]], limit: float) -> None:
        """`groups` has the processes of each rank. After `limit` seconds, none is waited for."""
        self.groups = {
            group: _written(members)
            for group, members in groups.items()
            if limit and any(map(write_positions, members))
        }
        self._deadline = time.monotonic() + limit
        self._next_look = min(time.monotonic() + _PAUSE, self._deadline)

    def is_due(self) -> bool:
        return bool(self.groups) and time.monotonic() >= self._next_look

    def take_finished(self, groups: dict[int, list[int]]) -> list[int]:
        """Those of the groups that are no longer waited for."""
        now, before, self.groups = time.monotonic(), self.groups, {}
        self._next_look = min(now + _PAUSE, self._deadline)
        for group in before.keys() & groups.keys() if now < self._deadline else ():
            written = _written(groups[group])
            # A fall means that it has closed a file, which it may be about to rename.
            if abs(written - before[group]) >= _SOME or any(map(waits_for_disk, groups[group])):
                self.groups[group] = written
        return [group for group in groups if group in before and group not in self.groups]


def _written(members: list[int]) -> int:
    return sum(bytes_stored(pid) + sum(write_positions(pid)) for pid in members)
