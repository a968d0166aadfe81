"""A job's shipped programs, held open: they are removed before a crash has been looked at."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from pyrun.orted.system import procfs

_MOST = 16  # Each takes a descriptor of the daemon's.


def hold(folder: str, names: Iterable[bytes]) -> dict[str, IO[bytes]]:
    """By path: programs and libraries first, then scripts. For a thread."""
    held: dict[str, IO[bytes]] = {}
    paths = [os.path.join(folder, os.fsdecode(name)) for name in names]
    programs = (path for path in paths if ".so" in path or os.access(path, os.X_OK))
    scripts = (path for path in paths if path.endswith(".py"))
    with suppress(OSError):
        for each in () if _is_on_nfs(folder) else (programs, scripts):
            for path in each:
                if len(held) == _MOST:
                    return held
                if path not in held and os.path.isfile(path):
                    held[path] = open(path, "rb", buffering=0)  # noqa: SIM115
    return held


def release(held: dict[str, IO[bytes]]) -> None:
    while held:
        held.popitem()[1].close()


def _is_on_nfs(folder: str) -> bool:
    """There, a file that is open stays behind under another name when it is removed."""
    device = os.stat(folder).st_dev
    mounts = procfs.read("/proc/self/mountinfo").splitlines()
    return any(f" {os.major(device)}:{os.minor(device)} " in m and " - nfs" in m for m in mounts)
