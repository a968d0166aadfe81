"""Putting results into the caller's directory: never outside it, and never over anything."""

import errno
import itertools
import os
import stat
from contextlib import suppress

from pyrun.protocol.folder import Folder, free_space, write_all
from pyrun.protocol.job import portable, raw
from pyrun.protocol.ship import Entry

_BLOCK = 1 << 20
_LONGEST_NAME = 255  # Bytes.
_NO_HARD_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS  # As on FAT, or in a mounted bucket.


class Destination:
    """A file gets its name only when it is whole and on the disk. Methods raise OSError."""

    def __init__(self, path: str) -> None:
        self._folder = Folder(path, follow=True)
        self._partial = f".pyrun-partial-{os.urandom(6).hex()}".encode()
        self._open: tuple[int, int] | None = None  # The partial file's folder, and itself.
        self._changed: set[str] = set()  # Folders that have new files.
        self.moved: list[tuple[str, str]] = []  # What was in the way, and its new name.

    def close(self) -> None:
        self.abandon()
        self._folder.close()

    def free_space(self) -> int | None:
        return free_space(self._folder.descriptor)

    def must_keep(self, name: str, since: int) -> bool:
        """Whether a folder has the name, or a file that was written after that time."""
        try:
            with self._folder.parent_of(name) as (parent, last):
                found = os.lstat(last, dir_fd=parent)
        except OSError:
            return False
        return stat.S_ISDIR(found.st_mode) or found.st_ctime_ns > since

    def add_folder(self, name: str) -> None:
        with self._folder.parent_of(f"{name}/-", self._make_folder):
            pass

    def add_link(self, name: str, target: bytes) -> None:
        with self._folder.parent_of(name, self._make_folder) as (parent, last):
            with suppress(OSError):
                if os.readlink(last, dir_fd=parent) == target:
                    return
            self._move_aside(parent, last, name)
            os.symlink(target, last, dir_fd=parent)

    def write(self, name: str, data: bytes) -> None:
        """The next part of a file. `finish` or `abandon` follows the last."""
        if not self._open:
            with self._folder.parent_of(name, self._make_folder) as (parent, _):
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                self._open = os.dup(parent), -1
                self._open = self._open[0], os.open(self._partial, flags, 0o600, dir_fd=parent)
        write_all(self._open[1], data)

    def finish(self, name: str, entry: Entry) -> None:
        assert self._open
        parent, file = self._open
        with suppress(PermissionError):  # Some file systems have neither.
            os.chmod(file, entry.mode & 0o777)
            os.utime(file, ns=(entry.changed, entry.changed))
        os.fsync(file)  # NFS tells of a full disk only now.
        with self._folder.parent_of(name) as (_, last):
            if not _is_same(file, parent, last):
                self._put(parent, last, name)
                self._changed.add(os.path.dirname(name))
        self.abandon()

    def flush(self) -> None:
        """Have the files' names on the disk too, before their other copies are removed."""
        for name in self._changed:
            inner = os.path.join(name, "-")
            # Not every file system can, and not every folder may be read.
            with suppress(OSError), self._folder.parent_of(inner) as (parent, _):
                folder = os.open(".", os.O_RDONLY, dir_fd=parent)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)

    def abandon(self) -> None:
        if self._open:
            (parent, file), self._open = self._open, None
            with suppress(OSError):
                os.close(file)
            with suppress(OSError):
                os.unlink(self._partial, dir_fd=parent)
            os.close(parent)

    def _put(self, parent: int, last: bytes, name: str) -> None:
        """Another job may be bringing a file of this name at this very moment."""
        while True:
            try:
                os.link(self._partial, last, src_dir_fd=parent, dst_dir_fd=parent)
                return
            except FileExistsError:
                pass
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                if _rename_unless_taken(parent, self._partial, last):
                    return
            self._move_aside(parent, last, name)

    def _make_folder(self, parent: int, last: bytes, name: str) -> None:
        with suppress(NotADirectoryError):  # Another job has just made it.
            self._move_aside(parent, last, name)
        with suppress(FileExistsError):
            os.mkdir(last, dir_fd=parent)

    def _move_aside(self, parent: int, last: bytes, name: str) -> None:
        """To a name as `cp --backup=numbered` gives. A folder is never moved."""
        with suppress(FileNotFoundError):
            os.lstat(last, dir_fd=parent)
            for number in itertools.count(1):
                suffix = b".~%d~" % number
                aside = last[: _LONGEST_NAME - len(suffix)] + suffix
                if _rename_unless_taken(parent, last, aside):
                    self.moved.append((name, os.path.join(os.path.dirname(name), portable(aside))))
                    return


def with_host(name: str, host: str) -> str:
    """log.txt becomes log.HOST.txt. A name that would be too long loses the end of its stem."""
    folder, last = os.path.split(name)
    stem, extension = os.path.splitext(last)
    ending = f".{host.replace('/', '_')}{extension}"
    while stem and len(raw(stem + ending)) > _LONGEST_NAME:
        stem = stem[:-1]
    return os.path.join(folder, stem + ending)


def _rename_unless_taken(parent: int, old: bytes, new: bytes) -> bool:
    """The name is taken first, since a rename would replace whatever has it."""
    try:
        os.close(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent))
    except FileExistsError:
        return False
    try:
        os.rename(old, new, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        os.unlink(new, dir_fd=parent)
        raise
    return True


def _is_same(file: int, parent: int, name: bytes) -> bool:
    """Whether a file with these very bytes and this mode has the name already."""
    try:
        ours, theirs = os.fstat(file), os.lstat(name, dir_fd=parent)
        if (ours.st_mode, ours.st_size) != (theirs.st_mode, theirs.st_size):
            return False
        other = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            offsets = range(0, ours.st_size, _BLOCK)
            return all(os.pread(file, _BLOCK, at) == os.pread(other, _BLOCK, at) for at in offsets)
        finally:
            os.close(other)
    except OSError:
        return False
