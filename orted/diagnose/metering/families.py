"""A rank's family, which is its process and all that this starts, and what /proc says of it."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the state.
_PARENT, _GROUP, _CPU, _THREADS, _BEGAN, _RESIDENT = 1, 2, slice(11, 15), 17, 19, 21
_SHARING_PAUSE = 2000  # Times as long as it took to learn what a process shares.


def _read(path: str) -> bytes:
    """A third of the cost of `open`, for the hundreds of files of one sample."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def uptime() -> float:
    """The clock by which /proc says when a process began."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Member:
    def __init__(self, pid: int, parent: int) -> None:
        self.pid, self.parent = pid, parent
        self.orphaned = False  # No member will reap it, and so take its CPU time over.
        self.cpu = 0.0  # With that of the children that it has reaped.
        self.resident = 0
        self.threads: dict[int, tuple[int, int]] = {}  # Nanoseconds on a CPU, and waiting for one.
        self._shared = 0
        self._shared_until = 0.0

    def private(self) -> int:
        """Its memory less what it shares. That takes a walk of its pages, so it is asked rarely."""
        if uptime() >= self._shared_until:
            began = time.thread_time()
            lines = _read(f"/proc/{self.pid}/smaps_rollup").splitlines()
            shared = (int(line.split()[1]) << 10 for line in lines if line.startswith(b"Shared_"))
            self._shared = sum(shared) if lines else self._shared
            self._shared_until = uptime() + (time.thread_time() - began) * _SHARING_PAUSE
        return max(self.resident - self._shared, 0)


class Reading(NamedTuple):
    memory: int
    delay: float  # For how long threads have waited for a CPU since the last reading, in all.
    demand: dict[int, float]  # By thread: for how long it has had a CPU, or wanted one.


class Family:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.members = {pid: Member(pid, 0)}
        self.began = int(fields[_BEGAN]) / _TICKS if (fields := _stat(pid)) else uptime()
        self._departed = 0.0  # The CPU time of members that no member has reaped.

    @property
    def cpu(self) -> float:
        return self._departed + sum(member.cpu for member in self.members.values())

    def read(self) -> Reading:
        delay, demand = 0, {}
        for member in list(self.members.values()):
            if not (fields := _stat(member.pid)):
                self._remove(member)
                continue
            member.parent, member.resident = int(fields[_PARENT]), int(fields[_RESIDENT]) * _PAGE
            member.orphaned = member.parent not in self.members
            member.cpu = sum(map(int, fields[_CPU])) / _TICKS
            tasks = f"/proc/{member.pid}/task"
            before, member.threads = member.threads, {}
            for thread in [member.pid] if fields[_THREADS] == b"1" else map(int, _listing(tasks)):
                if numbers := _read(f"{tasks}/{thread}/schedstat").split():
                    ran, waited = member.threads[thread] = int(numbers[0]), int(numbers[1])
                    had_run, had_waited = before.get(thread, (0, 0))
                    delay += waited - had_waited
                    demand[thread] = (ran - had_run + waited - had_waited) / 1e9
        return Reading(self._memory(), delay / 1e9, demand)

    def end(self, cpu: float) -> None:
        """The rank has exited, having used so much, with all that it has reaped."""
        for member in list(self.members.values()):
            if member.pid != self.pid and not _stat(member.pid):
                self._remove(member)
        self.members.pop(self.pid, None)
        self._departed += cpu

    def _remove(self, member: Member) -> None:
        if member.pid == self.pid:
            member.resident = 0  # It stays until `end` brings its exact time.
            return
        del self.members[member.pid]
        if member.orphaned:
            self._departed += member.cpu

    def _memory(self) -> int:
        """Workers that were forked share most of their parent's memory, which counts once."""
        counted = [member for member in self.members.values() if not self._is_borrower(member)]
        *others, largest = sorted(counted, key=lambda member: member.resident)
        return largest.resident + sum(member.private() for member in others if member.resident)

    def _is_borrower(self, member: Member) -> bool:
        """From vfork to exec a child has its parent's very pages, which look private in both."""
        parent = self.members.get(member.parent)
        return parent is not None and parent.resident == member.resident


class Census:
    """Finds the families' new members. It looks at each of the host's processes only once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._strangers: dict[int, tuple[int, int]] = {}  # Each one's parent and group.

    def update(self, families: Mapping[int, Family]) -> None:
        """`families` go by the ranks' pids."""
        present = set(_listing("/proc"))
        if gone := set(map(int, filter(str.isdigit, self._seen - present))):
            self._strangers = {  # A rank's next child may get the pid of one's parent.
                pid: (0 if parent in gone else parent, group)
                for pid, (parent, group) in self._strangers.items()
                if pid not in gone
            }
        for name in filter(str.isdigit, present - self._seen):
            if fields := _stat(int(name)):
                self._strangers[int(name)] = int(fields[_PARENT]), int(fields[_GROUP])
        self._seen = present
        owners = {pid: family for family in families.values() for pid in family.members}
        # A rank leads a group, which also holds those whose parent had gone before we saw them.
        while found := [
            (pid, parent, family)
            for pid, (parent, group) in self._strangers.items()
            if (family := owners.get(pid) or owners.get(parent) or families.get(group))
        ]:
            # Parents first: a child that is reaped between two readings must not count twice.
            for pid, parent, family in sorted(found, key=lambda each: each[0]):
                del self._strangers[pid]
                family.members.setdefault(pid, Member(pid, parent))
                owners[pid] = family
