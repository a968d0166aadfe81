"""The shared libraries and the modules that this process has loaded."""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

libc = ctypes.CDLL(None)

_CHUNK = 1 << 22


def loaded() -> list[str]:
    """Their paths, and the interpreter's own."""
    paths = (os.fsdecode(row[5]) for row in _mappings() if len(row) == 6 and b"x" in row[1])
    return [path for path in dict.fromkeys(paths) if path.startswith("/")]


def shared_memory() -> set[bytes]:
    """The address ranges at which a forked process would write to its parent's memory."""
    return {row[0] for row in _mappings() if row[1] == b"rw-s"}


def _mappings() -> list[list[bytes]]:
    with open("/proc/self/maps", "rb") as maps:
        return [line.split(None, 5) for line in maps.read().splitlines()]


def functions(paths: list[str], library: str, *names: str) -> Iterator[Any]:
    """The functions of these names in each library whose file has `library` in its name."""
    for path in paths:
        if library in os.path.basename(path):
            try:
                handle = ctypes.CDLL(path, os.RTLD_NOLOAD)
            except OSError:
                continue
            yield from (getattr(handle, name) for name in names if hasattr(handle, name))


def any_holds(paths: list[str], variable: bytes) -> bool:
    """We cannot see compiled code call getenv, but it must hold the name that it asks for."""
    return any(_holds(path, variable + b"\0") for path in paths)


def _holds(path: str, text: bytes) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            offsets = range(0, os.fstat(file.fileno()).st_size, _CHUNK)
            return any(text in os.pread(file.fileno(), _CHUNK + len(text), at) for at in offsets)
    except OSError:
        return True


def namespace(module: object) -> dict[str, Any]:
    # Not getattr: a lazy module would import more.
    return (
        object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
    )


def module_namespaces() -> list[dict[str, Any]]:
    return [namespace(each) for each in list(sys.modules.values())]
