"""The life of the warm process: it imports, then forks a shepherd for each job that it suits."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
import time

from ..descendants import kill_descendants
from ..descriptors import close_all_but
from ..orders import PMI_FD
from ..shepherd import Shepherd
from ..spawn import Forked
from . import hazards, libraries
from .forking import ForkingSpawner
from .freshness import Freshness
from .importing import Imports
from .messages import PreloadError, receive, tell
from .program import RankProgram
from .quick_exit import QuickExit
from .rebirth import Rebirth

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_RETURNED = 3  # As in protocol/tree.py.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Returns only in a rank, when its program has."""
    try:
        warm = WarmProcess(*receive()[1:])
        warm.serve()
    except PreloadError as refusal:
        tell("refused", *refusal.args)
        _leave()
    except Forked as forked:
        program, environment = forked.args
    warm.rebirth.begin(program, environment)
    program.run()


class WarmProcess:
    def __init__(
        self,
        modules: list[str],
        described: tuple[Any, ...],
        environment: dict[bytes, bytes],
        cpus: list[int],
    ) -> None:
        program = RankProgram(*described)
        os.set_inheritable(PMI_FD, False)
        close_all_but(PMI_FD)
        os.dup2(0, _RETURNED, inheritable=False)  # Ranks need the number: no import may take it.
        # The program may have modules of its own by these names.
        self._resource, _ = sys.modules.pop("resource"), sys.modules.pop("select")
        _tie_to_daemon(True)
        began = time.time_ns()
        imports = Imports(modules, program)
        _flush()
        _tie_to_daemon(False)

        self._libraries = libraries.loaded()
        self._freshness = Freshness(imports, program, environment, self._libraries, began)
        self.rebirth = Rebirth(imports, environment, self._libraries)
        self._inherited = _opened_by_imports()
        self._masks: list[Any] | None = None  # Those of the last job.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        libraries.libc.prctl(_PR_SET_NAME, b"pyrun-preload")
        os.sched_setaffinity(0, cpus)
        os.chdir("/")
        QuickExit()
        tell("imported", hazards.warnings(imports.readers))

    def serve(self) -> NoReturn:
        while order := receive():
            _, apps, masks, socket = order
            if difference := self._difference(apps, masks):
                tell("stale", difference)
            else:
                tell("forked", self._fork_shepherd(socket))
            os.close(socket)
        _leave()

    def _difference(self, apps: list[Any], masks: list[Any]) -> str:
        if hazards.threads_are_placed(self._libraries, masks) and self._masks not in (None, masks):
            return "their CPUs"
        if self._masks and self._freshness.files_changed():
            return "the modules' files"
        self._masks = masks
        found = (self._freshness.difference(RankProgram(*each), env) for each, env in apps)
        return next(filter(None, found), "")

    def _fork_shepherd(self, socket: int) -> int:
        """By way of a child that exits at once, so that the daemon adopts it."""
        reading, writing = os.pipe()
        try:
            between = os.fork()
        except OSError:
            between = -1
        if not between:
            try:
                pid = os.fork()
            except OSError:
                os._exit(1)
            if not pid:
                os.close(reading)
                os.close(writing)
                self._be_shepherd(socket)
            os.write(writing, str(pid).encode())
            os._exit(0)
        os.close(writing)
        pid = int(os.read(reading, 16) or 0)
        os.close(reading)
        if not pid:
            raise PreloadError(
                "The process with the preloaded modules cannot fork.",
                "Free some memory, or raise the limit on processes (ulimit -u).",
            )
        os.waitpid(between, 0)
        return pid

    def _be_shepherd(self, socket: int) -> NoReturn:
        os.setsid()
        os.dup2(socket, PMI_FD)
        os.close(socket)
        null = os.open(os.devnull, os.O_RDWR)
        for number in 0, 1, 2:
            os.dup2(null, number)
        os.close(null)
        shepherd = Shepherd(lambda settings: ForkingSpawner(settings, self._inherited))
        users = sys.modules.get("resource")
        sys.modules["resource"] = self._resource  # os.wait4 imports it.
        try:
            shepherd.serve()
        except Forked:
            del sys.modules["resource"]
            sys.modules.update({"resource": users} if users else {})
            raise
        except Exception:
            os._exit(1)  # The exit handlers of the imports are not for us to run.
        os._exit(0)


def _tie_to_daemon(tied: bool) -> None:
    """While we import we cannot see the daemon go, and must keep hold of what the imports start."""
    death_signal = _signal.SIGKILL if tied else 0
    for option, value in (_PR_SET_PDEATHSIG, death_signal), (_PR_SET_CHILD_SUBREAPER, tied):
        libraries.libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _flush() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        try:
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):
            pass
    libraries.libc.fflush(None)


def _opened_by_imports() -> dict[int, int | None]:
    """Each such descriptor, with the standard stream that it is a copy of, if it is."""
    files = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            status = os.fstat(number)
        except OSError:  # That of the listing itself.
            continue
        files[number] = status.st_dev, status.st_ino
    streams = {files.pop(number, None): number for number in (0, 1, 2)}
    return {key: streams.get(file) for key, file in files.items() if key not in (_RETURNED, PMI_FD)}


def _leave() -> NoReturn:
    """Without the exit handlers of the imports, which are for the ranks to run."""
    libraries.libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    kill_descendants()
    os._exit(0)
