"""What a process is busy with, as /proc tells it. No file server is asked, since one may hang."""

from __future__ import annotations

import os
import time

from .descendants import read_proc, stat_of, target_of

_NO_DATA = "/dev/", "/proc/", "/sys/", "/memfd:"


def state_of(pid: int) -> bytes:
    return (stat_of(pid) or [b"X"])[0]


def cpu_time(pid: int) -> int:
    """In nanoseconds, of all its threads. /proc counts in ticks, and would miss light work."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # The clock that clock_getcpuclockid names.
    except OSError:
        return 0


def waits_for_disk(pid: int) -> bool:
    """A process's own state is only that of its main thread."""
    return any(state_of(int(thread)) == b"D" for thread in _entries(pid, "task"))


def open_files(pid: int) -> set[str]:
    return {target_of(f"/proc/{pid}/fd/{number}") for number in _entries(pid, "fd")}


def write_positions(pid: int) -> list[int]:
    """Its place in each file that it may write, but for logs: stdout, stderr, and appending."""
    positions = []
    for number in _entries(pid, "fd"):
        path = target_of(f"/proc/{pid}/fd/{number}") if int(number) > 2 else ""
        if path.startswith("/") and not path.startswith(_NO_DATA):
            info = _fields(pid, f"fdinfo/{number}")
            flags = int(info.get(b"flags", b"0"), 8)
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                positions.append(int(info.get(b"pos", 0)))
    return positions


def bytes_stored(pid: int) -> int:
    """Unlike a position, this grows during one long write, and with pwrite and mmap."""
    return int(_fields(pid, "io").get(b"write_bytes", 0))


def _fields(pid: int, name: str) -> dict[bytes, bytes]:
    return dict(line.partition(b":")[::2] for line in read_proc(pid, name).splitlines())


def _entries(pid: int, folder: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{folder}")
    except OSError:
        return []
