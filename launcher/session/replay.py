"""Stdin for a job that may restart: each attempt gets it from its start.

A file is read again. What comes from a pipe or a terminal is copied, as the job takes it, to a
temporary file without a name, which no kill can leave behind.
"""

import errno
import os
import stat

from pyrun.launcher.display.messages import write_all
from pyrun.launcher.session.stdin import StdinPump
from pyrun.protocol.client import STDIN_CHUNK
from pyrun.protocol.errors import PyrunError

_MOST_IN_MEMORY = 1 << 30  # A tmpfs counts against the job's memory limit.
_REFUSAL = "The job cannot restart with its whole input"


class Replay:
    def __init__(self, pump: StdinPump) -> None:
        self._pump = pump
        found = os.fstat(0)
        # The files of /proc claim to be empty, and differ each time.
        self._past = _File() if stat.S_ISREG(found.st_mode) and found.st_size else _Copy()
        self._taken = 0  # Bytes that any attempt has had.
        self._refusal: PyrunError | None = None

    def piece_at(self, position: int) -> bytes | None:
        """As `StdinPump.take`. Raises PyrunError if what an earlier attempt had cannot be read."""
        if position < self._taken:
            return self._again(position)
        if piece := self._pump.take():
            self._keep(piece)
        return piece

    def check(self) -> None:
        """An attempt has ended. Raises PyrunError if the next cannot have the same input."""
        if self._refusal:
            raise self._refusal
        if self._taken and isinstance(self._past, _File) and self._past.has_changed():
            raise PyrunError(
                f"{_REFUSAL}: the file on stdin has changed since the job began.",
                "Give the job a copy that nothing writes to.",
            )

    def _again(self, position: int) -> bytes:
        size, reason = min(STDIN_CHUNK, self._taken - position), "it has been cut short"
        try:
            if data := os.pread(self._past.descriptor, size, self._past.start + position):
                return data
        except OSError as error:
            reason = str(error.strerror)
        raise PyrunError(f"{_REFUSAL}: stdin cannot be read again: {reason}.", "Run it anew.")

    def _keep(self, data: bytes) -> None:
        self._taken += len(data)
        if isinstance(self._past, _Copy) and not self._refusal:
            try:
                self._past.add(data)
            except OSError as error:  # This attempt goes on, and may well be the last.
                self._past.discard()
                self._refusal = PyrunError(
                    f"{_REFUSAL}: no copy of stdin could be kept in {self._past.folder}: "
                    f"{error.strerror}.",
                    "Give the input as a file (< FILE), or set TMPDIR to a disk with more room.",
                )


class _File:
    descriptor = 0

    def __init__(self) -> None:
        self.start = os.lseek(0, 0, os.SEEK_CUR)
        self._found = os.fstat(0)

    def has_changed(self) -> bool:
        try:
            now = os.fstat(0)
        except OSError:
            return True  # Another host has removed it.
        return (now.st_size, now.st_mtime_ns) != (self._found.st_size, self._found.st_mtime_ns)


class _Copy:
    start = 0

    def __init__(self) -> None:
        self.descriptor = -1
        self.folder = "a temporary folder"
        self._room = 0

    def add(self, data: bytes) -> None:
        if self.descriptor < 0:
            import tempfile

            self.folder = tempfile.gettempdir()
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
            self._room = _room_for(self.descriptor)
        self._room -= len(data)
        if self._room < 0:
            raise OSError(errno.ENOSPC, "it would take too much of the free space")
        write_all(self.descriptor, data)

    def discard(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def _room_for(descriptor: int) -> int:
    """An endless input must not fill a disk that the job needs too."""
    disk, device = os.fstatvfs(descriptor), os.fstat(descriptor).st_dev
    half = disk.f_bavail * disk.f_frsize // 2 if disk.f_blocks else _MOST_IN_MEMORY
    number = f" {os.major(device)}:{os.minor(device)} ".encode()
    with open("/proc/self/mountinfo", "rb") as mounts:
        in_memory = any(number in line and b" - tmpfs " in line for line in mounts)
    return min(half, _MOST_IN_MEMORY) if in_memory else half
