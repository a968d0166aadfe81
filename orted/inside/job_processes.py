"""One job's processes, in its shepherd: starting, signalling and reaping them, and their end.

Each rank leads a process group, and a signal goes to all of it. But a Python process that handles
the signal gets it alone at first, since its handler may need its workers, such as a DataLoader's.
They are sheltered until it has gone, or only waits. A rank that is writing a file may get its
signal late (writers.py). When the ranks are over, their helpers get time (helpers.py).
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from . import cleanup, scratch
from .activity import cpu_time, waits_for_disk
from .descendants import (
    children_by_parent,
    commands_of,
    kill_descendants,
    read_proc,
    send_signal,
    target_of,
)
from .helpers import Helpers
from .orders import SLOW_HELPERS
from .signals import FOR_RANKS
from .spawn import Spawner, Unstartable
from .writers import Writers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .orders import Message

_AFTER_KILL = 5.0  # For ranks that are stuck in the kernel.
_LOOK = 0.25  # Only the exits of our own children wake us.
_SLOW_STOP = 2.0  # After which we say whom we wait for.
_IDLE = 0.05  # Of a CPU. Libraries' threads poll while a Python waits.


class JobProcesses:
    def __init__(
        self, spawner: Spawner, settings: dict[str, Any], tell: Callable[[Message], None]
    ) -> None:
        """Of the settings, it takes "grace"; "scratch": scratch.clear's arguments, or None; and
        "cleanup", how the paths start that are removed at the end.
        """
        self.cleanup: list[str] = list(settings["cleanup"])
        self._spawner = spawner
        self._grace, self._scratch = settings["grace"], settings["scratch"]
        self._tell = tell
        self._ranks: dict[int, int] = {}  # By pid, until they are reaped.
        self._groups: dict[int, int] = {}  # Likewise: stopped and reaped, but their groups live.
        self._outputs: set[str] = set()
        self._sheltered: set[int] = set()  # They have yet to get the signal that stops the job.
        self._stop_signal = 0
        self._writers = Writers({}, 0)  # So have these.
        self._cpu_times: dict[int, int] = {}  # Of the groups with sheltered processes,
        self._cpu_times_at = 0.0  # and when they were read.
        self._spawning = True
        self._stopped = False
        self._childless = True
        self._helpers: Helpers | None = None
        self._killed: list[str] = []  # What outlasted the grace period behind a wrapper.
        self._slow_at: float | None = None
        self._said_slow = False
        self._give_up_at: float | None = None
        self._hurried = False

    def spawn(self, batch: list[Any], last: bool, descriptors: list[int]) -> None:
        spawned, given = [], iter(descriptors)
        for rank, app, variables, cpus, numbers in batch if self._spawning else ():
            pairs = [(next(given), number) for number in numbers]
            try:
                pid = self._spawner.spawn(app, variables, cpus, pairs, rank)
            except Unstartable as error:
                self._tell(("unstartable", rank, *error.args))
                last = True
                break
            self._outputs.update(
                os.readlink(f"/proc/self/fd/{each}") for each, number in pairs if number in (1, 2)
            )
            self._ranks[pid] = rank
            self._childless = False
            spawned.append((rank, pid, time.time()))
        self._spawning &= not last
        self._tell(("spawned", spawned))

    def signal(self, number: int) -> None:
        self._signal(number, self._all_groups())

    def _all_groups(self) -> list[int]:
        return [*self._ranks, *self._groups]

    def _signal(self, number: int, groups: list[int]) -> set[int]:
        """Returns the processes that were sheltered from it."""
        exposed, sheltered = _members(groups, number) if number in FOR_RANKS else ({}, {})
        for group in groups:
            # One call for the whole group misses no process that is being forked.
            for pid in exposed[group] if sheltered.get(group) else [-group]:
                send_signal(pid, number)
        return {pid for members in sheltered.values() for pid in members}

    def stop(self, number: int, spare_writers: bool) -> None:
        """The job is to end. With 0, the ranks have had their signal, or will get it later."""
        self._begin_to_stop()
        if number:
            groups = self._all_groups()
            if spare_writers:
                self._writers = Writers(_members(groups, 0)[0], self._grace / 2)
            others = [group for group in groups if group not in self._writers.groups]
            self._stop_signal, self._sheltered = number, self._signal(number, others)
        # A suspended rank cannot run its handler, and would lose its chance to clean up.
        self.signal(_signal.SIGCONT)

    def kill(self, at_once: bool) -> None:
        """Unless `at_once`, a process that has had no signal yet still gets SIGTERM first."""
        self._begin_to_stop()
        self._hurried |= at_once
        self._give_up_at = time.monotonic() + _AFTER_KILL
        self._grace = 0
        if self._helpers:
            self._helpers.expire()
        exposed, _ = _members(self._all_groups(), 0)
        for group, members in exposed.items():
            for pid in members:
                if pid not in self._sheltered:
                    if group in self._groups and not at_once:
                        self._killed += commands_of([pid])
                    send_signal(pid, _signal.SIGKILL)
        for pid in self._ranks:  # It may have moved to another group.
            send_signal(pid, _signal.SIGKILL)
        self._groups, self._sheltered, self._writers = {}, set(), Writers({}, 0)

    def reap(self) -> None:
        exits = []
        while not self._childless:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self._childless = True
                break
            if not pid:
                break
            if pid in self._ranks:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                rank, peak = self._ranks.pop(pid), usage.ru_maxrss * 1024
                cpu = usage.ru_utime + usage.ru_stime
                exits.append((rank, code, self._stopped, time.time(), peak, cpu))
                if self._stopped and self._give_up_at is None:
                    self._groups[pid] = rank
        # A wrapper script dies of the signal at once, while the program that it started is still
        # in its handler: the grace period is for the whole group.
        self._groups = {pid: rank for pid, rank in self._groups.items() if send_signal(-pid, 0)}
        if exits:
            self._tell(("exited", exits))

    def patience(self) -> float | None:
        """Seconds until the next call is due, if any is; 0 if the job is to `end` now."""
        if self._spawning:
            return None
        if self._childless:
            return 0
        now = time.monotonic()
        if self._slow_at is not None and now > self._slow_at and not self._said_slow:
            self._say_slow()
        if self._ranks or self._groups:
            if self._give_up_at is not None and now > self._give_up_at:
                return 0
            if self._writers.is_due():
                finished = self._writers.take_finished(_members(self._all_groups(), 0)[0])
                self._sheltered |= self._signal(self._stop_signal, finished)
            if self._sheltered:
                self._expose()
            return _LOOK if self._stopped else None
        if self._hurried:
            return 0
        if not self._helpers:
            self._helpers = Helpers(self._outputs, self._grace)
            self._slow_at = self._slow_at or now + SLOW_HELPERS
        return self._helpers.patience()

    def end(self) -> Message:
        """Kill whatever is left, and return the "empty" message."""
        all_dead = self._childless or kill_descendants()
        for start in self.cleanup:
            cleanup.remove_all(start)
        self._spawner.restore()
        if self._scratch:
            scratch.clear(*self._scratch)
        stopped = self._helpers.stopped if self._helpers else []
        return "empty", all_dead and self._spawner.reusable, stopped, self._killed

    def _begin_to_stop(self) -> None:
        self.reap()  # One that has already exited did so by itself.
        self._spawning, self._stopped = False, True
        self._slow_at = self._slow_at or time.monotonic() + _SLOW_STOP

    def _expose(self) -> None:
        """Pass the signal on to the processes whose Python has gone, or seems to wait for them."""
        exposed, sheltered = _members(self._all_groups(), self._stop_signal)
        for group in self._idle({group: exposed[group] for group in sheltered}):
            exposed[group] += sheltered[group]
        # Parents first: a shell whose child died first would exit without running its trap.
        for pid in [pid for each in exposed.values() for pid in each if pid in self._sheltered]:
            self._sheltered.remove(pid)
            send_signal(pid, self._stop_signal)

    def _idle(self, groups: dict[int, list[int]]) -> list[int]:
        """Those that have done nothing for a third of the grace period."""
        seconds = time.monotonic() - self._cpu_times_at
        if self._cpu_times and seconds < self._grace / 3:
            return []
        before, self._cpu_times_at = self._cpu_times, time.monotonic()
        self._cpu_times = {group: sum(map(cpu_time, pids)) for group, pids in groups.items()}
        return [
            group
            for group in groups.keys() & before.keys()
            if self._cpu_times[group] - before[group] < _IDLE * seconds * 1e9
            and not any(map(waits_for_disk, groups[group]))
        ]

    def _say_slow(self) -> None:
        ranks = sorted([*self._ranks.values(), *self._groups.values()])
        helpers = commands_of(self._helpers.awaited) if self._helpers else []
        if (ranks or helpers) and self._give_up_at is None:
            self._said_slow = True
            self._tell(("waiting", ranks, helpers))


def _members(groups: list[int], number: int) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """Each group's processes: those that are to get this signal, and those sheltered from it."""
    exposed: dict[int, list[int]] = {group: [] for group in groups}
    sheltered: dict[int, list[int]] = {}
    children = children_by_parent() if groups else {}
    found = [(pid, False) for pid in children.get(os.getpid(), ())]
    for pid, is_sheltered in found:
        try:
            group = os.getpgid(pid)
        except OSError:
            group = 0
        if group in exposed:
            (sheltered if is_sheltered else exposed).setdefault(group, []).append(pid)
        if pid in children:
            shelters = is_sheltered or bool(number and _is_python_that_handles(pid, number))
            found += [(child, shelters) for child in children[pid]]
    return exposed, sheltered


def _is_python_that_handles(pid: int, number: int) -> bool:
    if number == _signal.SIGINT:
        return False  # Every Python does, and expects Ctrl-C to reach its children too.
    if not os.path.basename(target_of(f"/proc/{pid}/exe")).startswith(("python", "pypy")):
        return False
    lines = read_proc(pid, "status").splitlines()
    masks = (line.split()[1] for line in lines if line.startswith((b"SigCgt:", b"SigBlk:")))
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
