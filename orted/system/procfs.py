"""What the kernel's files tell. A process may end at any moment, so a missing file is empty."""

import os
import time
from functools import lru_cache


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def environ(pid: int) -> dict[str, str]:
    """The variables that a process was started with."""
    return dict(entry.partition("=")[::2] for entry in read(f"/proc/{pid}/environ").split("\0"))


def oom_kills() -> int:
    """How often the out-of-memory killer has struck on this host; -1 if nobody counts."""
    return int(read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0] or -1)


def recent_oom_kills() -> int:
    """For the start of a job. Jobs that start within one second share a reading."""
    return _oom_kills_at(int(time.monotonic()))


@lru_cache(maxsize=1)
def _oom_kills_at(_second: int) -> int:
    return oom_kills()
