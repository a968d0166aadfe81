"""The shared libraries that this process has loaded."""

from __future__ import annotations

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

libc = ctypes.CDLL(None)


def loaded() -> list[str]:
    """Their paths, and the interpreter's own."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split(None, 5) for line in maps.read().splitlines()]
    paths = (os.fsdecode(row[5]) for row in rows if len(row) == 6 and b"x" in row[1])
    return [path for path in dict.fromkeys(paths) if path.startswith("/")]


def functions(paths: list[str], library: str, *names: str) -> Iterator[Any]:
    """The functions of these names in each library whose file has `library` in its name."""
    for path in paths:
        if library in os.path.basename(path):
            try:
                handle = ctypes.CDLL(path, os.RTLD_NOLOAD)
            except OSError:
                continue
            yield from (getattr(handle, name) for name in names if hasattr(handle, name))
