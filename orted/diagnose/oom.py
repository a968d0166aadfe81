"""Evidence that the kernel's out-of-memory killer sent a SIGKILL.

Anybody may read how often it has struck on this host, for a cgroup's limit too. Whom it struck is
in the kernel's log, which many sites keep from users.
"""

import os
from collections.abc import Iterator

from pyrun.orted.system import procfs

_REMEDY = "Put fewer ranks on each node, or ask for more memory."
_NO_LIMIT = 1 << 60


def explain_sigkill(pid: int, kills_before: int) -> tuple[str, str]:
    """The detail and the remedy for a report. `pid` is 0 if it was a rank's child that died."""
    if (kills := procfs.oom_kills()) < 0:
        return "It was not sent by pyrun." * bool(pid), ""
    if kills <= kills_before:
        return "It was not sent by pyrun, nor by the kernel's out-of-memory killer." * bool(pid), ""
    victims = [line for line in _kernel_log() if b"Killed process " in line]
    if any(b"Killed process %d " % pid in line for line in victims):
        detail = "It ran out of memory: the kernel's log names it as the OOM killer's victim."
    else:
        detail = "It probably ran out of memory: the OOM killer struck on its host during the job."
    if limit := _memory_limit():
        detail += f" Its cgroup may use {limit >> 20:,} MiB."
    return detail, _REMEDY


def _kernel_log() -> Iterator[bytes]:
    try:
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            while record := log.read(1 << 13):
                yield record
    except OSError:
        return


def _memory_limit() -> int | None:
    """The lowest of our cgroup and those above it. Ranks are in the same."""
    limits = []
    for line in procfs.read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        steps = group.split("/")
        for depth in range(1, len(steps) + 1):
            text = procfs.read(
                f"/sys/fs/cgroup/{controllers}{'/'.join(steps[:depth])}/{name}"
            ).strip()
            if text.isdecimal() and int(text) < _NO_LIMIT:
                limits.append(int(text))
    return min(limits, default=None)
