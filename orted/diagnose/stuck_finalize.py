"""Finds an mpi4py rank that an uncaught exception has left waiting in MPI_Finalize.

Behind a script or in a container, Python has no hook of ours (system/hooking.py), so its traceback
is all that we get. A program may also print one and go on, and a script may deal with the failure.
So a rank counts only if nothing can have caught the exception, and its interpreter has shut down
but stays.
"""

import ast
import asyncio
import os
import re
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from pyrun.orted.diagnose.stacks.processes import status_of
from pyrun.orted.inside.descendants import family, stat_of
from pyrun.orted.system import procfs
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import LimitError

_PAUSE = 2.5  # Seconds. MPI_Finalize is soon over if all ranks have come to it.
_LOOKS = 5  # If it runs on for longer, the traceback may be that of a copy that it has started.
_MAX_TEXT = 1 << 16
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_COPIES = re.compile(r"""sys\.executable|\bfork\(|["']python[\d.]*["' ]""")
_SOURCE = "<a rank's main module>"
# Its own interpreter has warned of the same. `catch_warnings` is not safe in a thread.
warnings.filterwarnings("ignore", module=_SOURCE)


class PrintedTraceback:
    """It begins as a rank prints the heading, and is given what follows on the same stream."""

    def __init__(self) -> None:
        self.time = time.time()
        self._text = b""

    @property
    def text(self) -> bytes:
        return _COLOUR.sub(b"", self._text)

    def add(self, data: bytes) -> None:
        self._text += data[: _MAX_TEXT - len(self._text)]

    async def leaves_stuck(self, rank_pid: int, in_mpi: Callable[[], bool]) -> bool:
        had_shut_down = False
        for _ in range(_LOOKS):
            await asyncio.sleep(_PAUSE)
            with suppress(LimitError):  # No thread is to be had now.
                pid = await in_thread(_raiser, rank_pid, os.fsdecode(self.text), self.time)
                if not (pid and in_mpi()):
                    return False
                if had_shut_down:
                    return True
                had_shut_down = _has_shut_down(pid)
        return False


def _raiser(rank_pid: int, traceback: str, printed_at: float) -> int:
    """The process with mpi4py whose main module this exception has ended; else 0."""
    frames = _FRAME.findall(traceback)
    as_module = bool(frames) and frames[0][2] == "_run_module_as_main"
    modules = [frame for frame in frames[: None if as_module else 1] if frame[2] == "<module>"]
    if not modules:
        return 0
    path, line, _ = modules[0]
    for pid in family(rank_pid):
        if not (_runs(pid, path) and "/mpi4py/MPI." in procfs.read(f"/proc/{pid}/maps")):
            continue
        started = _start_time(pid)
        source = f"/proc/{pid}/root{path}" if os.path.isabs(path) else f"/proc/{pid}/cwd/{path}"
        if started < printed_at and (as_module or _is_unguarded(source, int(line), started)):
            return 0 if _may_have_run_a_copy(pid, source) else pid
    return 0


def _may_have_run_a_copy(pid: int, source: str) -> bool:
    """The traceback of a copy looks the same, and its parent may have gone on to end well."""
    has_reaped = stat_of(pid)[8:9] != [b"0"]  # The page faults of the children it has waited for.
    return has_reaped and os.path.isfile(source) and bool(_COPIES.search(procfs.read(source)))


def _runs(pid: int, path: str) -> bool:
    """Whether its command line names that file, as a script or as a module."""
    for word in procfs.read(f"/proc/{pid}/cmdline").split("\0")[1:]:
        module = word.replace(".", "/")
        names = os.path.basename(word), f"{module}.py", f"{module}/__main__.py"
        if any(f"/{path}".endswith(f"/{name}") for name in names):
            return True
    return False


def _start_time(pid: int) -> float:
    if not (fields := stat_of(pid)):
        return time.time()
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _is_unguarded(path: str, line: int, started: float) -> bool:
    """A traceback that the program prints itself begins within the statement that caught it."""
    try:
        if not os.path.isfile(path) or os.path.getmtime(path) > started + 1:
            return False  # It may no longer be the text that runs.
        with open(path, "rb") as file:
            tree = ast.parse(file.read(), _SOURCE)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False
    guards = (node for node in ast.walk(tree) if isinstance(node, ast.With | ast.Try | ast.TryStar))
    return not any(
        guard.lineno <= line <= (guard.body[-1].end_lineno or line)
        for guard in guards
        if isinstance(guard, ast.With) or guard.handlers
    )


def _has_shut_down(pid: int) -> bool:
    """Python gives up its handler of SIGINT at its very end, before mpi4py calls MPI_Finalize."""
    status = status_of(pid)
    masks = (int(status[name], 16) for name in ("SigCgt", "SigIgn"))
    return bool(status) and not any(mask >> (signal.SIGINT - 1) & 1 for mask in masks)
