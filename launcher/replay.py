"""Stdin for a job that may restart: each attempt gets it from its start.

A file is read again. What comes from a pipe or a terminal is copied, as the job takes it, to a
temporary file without a name, which no kill can leave behind.
"""

import errno
import os
import stat
import threading
from collections.abc import Callable

from pyrun.launcher.display.messages import write_all
from pyrun.launcher.stdin import StdinPump
from pyrun.protocol.client import STDIN_CHUNK
from pyrun.protocol.errors import PyrunError

_MOST_IN_MEMORY = 1 << 30  # A tmpfs counts against the job's memory limit.
_REFUSAL = "The job cannot restart with its whole input"


class Replay:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._pump = StdinPump(self._arrived)
        self._lock = threading.Lock()
        found = os.fstat(0)
        # The files of /proc claim to be empty, and differ each time.
        self._past = _File() if stat.S_ISREG(found.st_mode) and found.st_size else _Copy()
        self._taken = 0  # Bytes that any attempt has had,
        self._position = 0  # and those that this one has.
        self._next: bytes | None = None  # The piece after those taken. Empty is the end.
        self._wanted = self._reading = False
        self._refusal: PyrunError | None = None

    def want(self) -> None:
        """Raises PyrunError if what an earlier attempt had cannot be read."""
        with self._lock:
            self._wanted = True
            self._serve()

    def rewind(self) -> None:
        """An attempt has ended. Raises PyrunError if the next cannot have the same input."""
        with self._lock:
            self._position = 0
            if self._wanted:
                self._answer(b"")  # The head counts its answers, and drops this one.
            if self._refusal:
                raise self._refusal
            if self._taken and isinstance(self._past, _File) and self._past.has_changed():
                raise PyrunError(
                    f"{_REFUSAL}: the file on stdin has changed since the job began.",
                    "Give the job a copy that nothing writes to.",
                )

    def _arrived(self, data: bytes) -> None:
        with self._lock:
            self._next, self._reading = data, False
            if self._wanted:
                self._serve()

    def _serve(self) -> None:
        if self._position < self._taken:
            self._answer(self._again())
        elif (data := self._next) is not None:
            if data:
                self._next = None
                self._keep(data)
            self._answer(data)
        elif not self._reading:
            self._reading = True
            self._pump.want()

    def _answer(self, data: bytes) -> None:
        self._wanted = False
        self._position += len(data)
        self._send(data)

    def _again(self) -> bytes:
        size, reason = min(STDIN_CHUNK, self._taken - self._position), "it has been cut short"
        try:
            if data := os.pread(self._past.descriptor, size, self._past.start + self._position):
                return data
        except OSError as error:
            reason = str(error.strerror)
        self._wanted = False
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
