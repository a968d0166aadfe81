"""Finding a rank's core file, by the kernel's core_pattern: see core(5)."""

import glob
import os
import re
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from pyrun.orted.system import elf, procfs

_APPORTS_FOLDER = "/var/lib/apport/coredump"
_MOST_FILES = 256
_CLOCK_SLACK = 60.0  # Seconds. A file's time may be by a file server's clock.


class Dumped(NamedTuple):
    path: str = ""
    file: BinaryIO | None = None  # Held open, since the next crash may take its name.
    program: str = ""
    note: str = ""  # In place of the above.
    in_journal: bool = False  # systemd-coredump has it.


def core_pattern() -> str:
    pattern = procfs.read("/proc/sys/kernel/core_pattern").rstrip("\n")
    adds_pid = procfs.read("/proc/sys/kernel/core_uses_pid").strip() not in ("", "0")
    return pattern + ".%p" * (adds_pid and "%p" not in pattern and pattern[:1] not in "|@")


def find_core(pattern: str, pid: int, cwd: str, started: float, allowed: bool) -> Dumped:
    """Of a rank or of a program that it ran. `allowed` is whether it began with a limit above 0.

    For a thread.
    """
    if pattern[:1] not in "|@":
        return _among(_as_glob(pattern, cwd), pid, started, allowed)
    handler = next(iter(pattern[1:].split()), "")
    if "apport" in handler:
        found = _among(f"{_APPORTS_FOLDER}/core.*", pid, started, False)
        if found.path:
            return found
    if not (allowed and handler):
        return Dumped()
    if "systemd" in handler:
        note = f"Its core went to systemd-coredump: on its host, run coredumpctl debug {pid}."
        return Dumped(note=note, in_journal=True)
    if "apport" in handler:
        return Dumped(note=f"Its core went to apport: see /var/crash and {_APPORTS_FOLDER} there.")
    return Dumped(note=f"Its host hands core files to {handler}.")


def _as_glob(pattern: str, cwd: str) -> str:
    """The file itself says whose it is, so any specifier may stand for anything."""
    pieces = re.split(r"(%.?)", pattern)
    wild = "".join(
        "%" if piece == "%%" else "*" if piece[:1] == "%" else glob.escape(piece)
        for piece in pieces
    )
    return os.path.join(glob.escape(cwd), wild)


def _among(wild: str, pid: int, started: float, allowed: bool) -> Dumped:
    recent = []
    for path in glob.iglob(wild):
        with suppress(OSError):
            if (changed := os.stat(path).st_mtime) > started - _CLOCK_SLACK:
                recent.append((str(pid) in path, changed, path))
    for _, _, path in sorted(recent, reverse=True)[:_MOST_FILES]:
        with suppress(OSError):
            file = elf.open_regular(path)
            core = elf.read_core(file.fileno())
            if core and pid in (core.pid, core.group):  # A rank leads a process group.
                return Dumped(os.path.normpath(path), file, core.program)
            file.close()
    if allowed and recent and "*" not in wild and recent[0][1] >= started:
        return Dumped(
            note=f"The core file {recent[0][2]} is another process's. To keep one of each, "
            "sysctl kernel.core_pattern needs a %p."
        )
    return Dumped()
