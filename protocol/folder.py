"""Reaching the files in a folder by names that came from another host, and never leaving it."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyrun.protocol.job import raw

# O_PATH, since a folder that may be entered need not be readable.
_FOLDER = os.O_PATH | os.O_DIRECTORY


class Folder:
    """It follows no link below its top, not even one that appears while it is at work."""

    def __init__(self, path: str, follow: bool = False) -> None:
        """With `follow`, the folder itself may be a link."""
        self.descriptor = os.open(raw(path), _FOLDER | (0 if follow else os.O_NOFOLLOW))

    def close(self) -> None:
        os.close(self.descriptor)

    @contextmanager
    def parent_of(
        self, name: str, make: Callable[[int, bytes, str], None] | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """The descriptor of the folder that holds `name`, and the name's last part.

        Where a folder is lacking, `make` gets the same two and the whole name of that one.
        """
        *folders, last = parts = name.split("/")
        if "\0" in name or any(part in ("", ".", "..") for part in parts):
            raise OSError(errno.EINVAL, "Its name leads out of the folder")
        parent = os.dup(self.descriptor)
        try:
            for depth, part in enumerate(map(raw, folders), 1):
                try:
                    inner = os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
                except (FileNotFoundError, NotADirectoryError):
                    if not make:
                        raise
                    make(parent, part, "/".join(folders[:depth]))
                    inner = os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
                os.close(parent)
                parent = inner
            yield parent, raw(last)
        finally:
            os.close(parent)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def stays_inside(name: str, target: str) -> bool:
    """Whether a link of this name within a folder points to something in that folder."""
    reached = os.path.normpath(os.path.join(os.path.dirname(name), target))
    return reached.split("/")[0] not in ("", "..")


def free_space(folder: int | str) -> int | None:
    """In bytes. A file system without a limit may claim to have no blocks at all."""
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize if found.f_blocks else None
