"""The life of the warm process: it imports, then forks a shepherd for each job that it suits."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import os
import sys
import time

from .. import cleanup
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
from .survey import NAMED, UNASKED, Survey
from .watching import SET_BY_PROGRAM, Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .watching import Cause

_RETURNED = 3  # As in protocol/tree.py.
_MAX_CAUSES = 3
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Returns only in a rank, when its program has."""
    faulthandler.enable(2)  # As in a plain rank, before any library sets handlers of its own.
    try:
        warm = WarmProcess(receive()[1])
        warm.serve()
    except PreloadError as refusal:
        tell("refused", *refusal.args)
        _leave()
    except Forked as forked:
        program, environment = forked.args
    warm.rebirth.begin(program, environment)
    program.run(warm.first)


class WarmProcess:
    """The request has "named" and "mode", for a Survey; "required", the modules that must import;
    "programs", one for each app; "model", the index of the one to import for; "environment", which
    this process was started with; "own" and "bound_apart", for a Watch; "cpus", to return to; and
    from a process that was spoiled, "left" and perhaps "targets".
    """

    def __init__(self, request: dict[str, Any]) -> None:
        programs = [RankProgram(*each) for each in request["programs"]]
        program = programs[request["model"]]
        os.set_inheritable(PMI_FD, False)
        close_all_but(PMI_FD)
        os.dup2(0, _RETURNED, inheritable=False)  # Ranks need the number: no import may take it.
        # The program may have modules of its own by these names.
        self._resource, _ = sys.modules.pop("resource"), sys.modules.pop("select")
        _tie_to_daemon(True)
        began = time.time_ns()
        self._survey = Survey(request["named"], request["mode"])
        self._targets, _ = self._survey.of(programs)
        if request["mode"] == UNASKED and (not self._targets or hazards.is_instrumented()):
            tell("nothing")
            _leave()
        imports = self._import(request, program)
        _flush()
        _tie_to_daemon(False)

        self._watch = imports.watch
        self._libraries = libraries.loaded()
        environment = request["environment"]
        self._freshness = Freshness(imports, program, environment, self._libraries, began)
        self.rebirth = Rebirth(imports, environment, self._libraries)
        self.first: list[str] = []  # What the ranks of the last job import before their program.
        self._inherited = _opened_by_imports()
        self._masks: list[Any] | None = None  # Those of the last job.
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        libraries.libc.prctl(_PR_SET_NAME, b"pyrun-preload")
        os.sched_setaffinity(0, request["cpus"])
        os.chdir("/")
        QuickExit()
        tell("imported", self._what_is_left(), self.rebirth.handled)

    def serve(self) -> NoReturn:
        while order := receive():
            _, apps, masks, socket = order
            if difference := self._difference(apps, masks):
                tell("stale", difference)
            else:
                tell("forked", self._fork_shepherd(socket))
            os.close(socket)
        _leave()

    def _import(self, request: dict[str, Any], program: RankProgram) -> Imports:
        targets = request.get("targets", self._targets)
        required = [] if "left" in request else request["required"]
        only_named = request["mode"] == NAMED and request["named"] == request["required"]
        left, named = request.get("left", {}), None if only_named else request["required"]
        watch = Watch(left, named, request["own"], request["bound_apart"])
        try:
            imports = Imports(targets, required, program, self._survey.sources(program), watch)
        except PreloadError:
            _remove(watch.temporaries)
            raise
        if watch.spoiled:
            _remove(watch.temporaries)
            tell("again", imports.shared, watch.left)
            _leave()
        return imports

    def _what_is_left(self) -> str:
        causes: dict[Cause, list[str]] = {}
        for module, name, _ in self._targets:
            for each in module, f"{module}.{name}":
                if cause := self._watch.cause(each):
                    causes.setdefault(cause, []).append(each)
                    break
        for cause in self._watch.left.values():  # As of a module that a lazy package loads.
            if len(causes) < _MAX_CAUSES:
                causes.setdefault(cause, [cause[0]])
        parts = []
        for (culprit, deed), modules in causes.items():
            names = ", ".join(dict.fromkeys(modules))
            parts.append(f"{names} ({'it' if names == culprit else culprit} {deed})")
        return f"Not preloaded, but imported by each rank: {'; '.join(parts)}." if parts else ""

    def _difference(self, apps: list[Any], masks: list[Any]) -> str:
        if hazards.placing_threads(self._libraries) and self._masks not in (None, masks):
            return "their CPUs"
        if self._masks and self._freshness.files_changed():
            return "the modules' files"
        self._masks = masks
        programs = [RankProgram(*each) for each, _ in apps]
        targets, seen = self._survey.of(programs)
        if targets != self._targets:
            return "their imports"
        # A module that waits for a variable must not be imported before the program has set it.
        causes = {name: self._watch.cause(name) for name in self._survey.named if name not in seen}
        self.first = [key for key, why in causes.items() if why and SET_BY_PROGRAM not in why[1]]
        found = map(self._freshness.difference, programs, [env for _, env in apps])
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


def _remove(temporaries: list[str]) -> None:
    for path in temporaries:
        cleanup.remove(path)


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
