"""Which run has a folder or a journal: a file that only one can create, and a killed one loses.

It takes no lock, for NFS and Lustre may refuse one, or grant it on each host separately. On the
holder's machine, /proc tells whether it lives. For other hosts it touches the file every second.

The file is one line: FORMAT, a random word, the machine, the pid and the process's start time.
"""

import os
import signal
import time
from collections.abc import Callable

from pyrun.client.children import start_thread

FORMAT = "1"
_BEAT = 1.0
_SILENCE = 5.0  # Seconds that we watch the file. Hosts' clocks differ, so its age says nothing.
_POLL = 0.1


class Claim:
    def __init__(self, path: str) -> None:
        self._path, self._released = path, False
        pid = str(os.getpid())
        self._line = f"{FORMAT} {os.urandom(8).hex()} {_machine()} {pid} {_birth(pid)}\n"
        every_second(self._beat, lambda: self._released)

    def take(self) -> bool:
        """False if a living run has it."""
        return self.is_held() or self._take(self._path)

    def is_held(self) -> bool:
        return _read(self._path) == self._line

    def release(self) -> None:
        self._released = True
        try:
            if self.is_held():
                os.unlink(self._path)
        except OSError:
            pass  # The next run sees that we are gone.

    def _beat(self) -> None:
        if self.is_held():
            os.utime(self._path)

    def _take(self, path: str) -> bool:
        try:
            with open(path, "x") as file:
                file.write(self._line)
            return True
        except FileExistsError:
            line = _read(path)
        # Of the runs that find it abandoned, only the one that gets the second name replaces it.
        heir = f"{path}.next"
        if _is_alive(path, line) or not self._take(heir):
            return False
        if _read(path) == line and os.path.lexists(path):
            os.rename(heir, path)
            return True
        os.unlink(heir)
        return self._take(path)


def every_second(chore: Callable[[], None], is_over: Callable[[], bool] = lambda: False) -> None:
    """From a thread, since the main one may be blocked in a write. A chore may fail."""

    def repeat() -> None:
        while not is_over():
            time.sleep(_BEAT)
            try:
                chore()
            except OSError:
                pass

    # The thread inherits the mask, and so never takes a signal that is meant for the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        start_thread(repeat, "chore")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_alive(path: str, line: str) -> bool:
    match line.split():
        case [version, _, machine, pid, birth] if (version, machine) == (FORMAT, _machine()):
            return _birth(pid) == birth
    deadline = time.monotonic() + _SILENCE
    try:
        first = _touched(path)
        while time.monotonic() < deadline:
            time.sleep(_POLL)
            if _touched(path) != first:
                return True
    except PermissionError:
        return True  # Another user's.
    except FileNotFoundError:
        pass
    return False


def _touched(path: str) -> int:
    with open(path, "rb") as file:  # NFS answers stat from its cache, but not open.
        return os.fstat(file.fileno()).st_mtime_ns


def _machine() -> str:
    """The same for runs that see each other's processes under the same numbers."""
    boot = _read("/proc/sys/kernel/random/boot_id").strip() or os.uname().nodename
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"


def _birth(pid: str) -> str:
    """What tells a process from a later one with its number. Empty if it has ended."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(4096)
    except OSError:
        return ""
