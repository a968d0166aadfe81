"""Making a forked process into what a fresh interpreter would be after the same imports."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys

from ..signals import FOR_RANKS
from .libraries import libc
from .thread_pools import ThreadPools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .importing import Imports
    from .program import RankProgram

_PR_SET_NAME = 15
_PR_GET_NAME = 16
_SIGACTION_SIZE = 256  # More than the structure takes on any Linux.
# Those for which the warm process or a shepherd has its own use.
_BORROWED = FOR_RANKS | {_signal.SIGCHLD}


class Rebirth:
    """Made right after the imports, which began with `environment`. It blocks all signals."""

    def __init__(
        self, imports: Imports, environment: dict[bytes, bytes], libraries: list[str]
    ) -> None:
        self._imports = imports
        self._environment = environment
        self._thread_pools = ThreadPools(libraries)
        self._mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        self._wakeup = _signal.set_wakeup_fd(-1)
        self._name = ctypes.create_string_buffer(16)
        libc.prctl(_PR_GET_NAME, self._name)
        self._handlers = []
        self.handled: list[int] = []  # The signals that do not have their default action.
        for number in _BORROWED:
            # Python does not know of a handler that compiled code has installed.
            action = ctypes.create_string_buffer(_SIGACTION_SIZE)
            libc.sigaction(number, None, action)
            self._handlers.append((number, _signal.getsignal(number), action))
            if any(action.raw[: ctypes.sizeof(ctypes.c_void_p)]):
                self.handled.append(number)

    def begin(self, program: RankProgram, environment: dict[bytes, bytes]) -> None:
        """In a rank that has its descriptors, with all signals blocked."""
        libc.prctl(_PR_SET_NAME, self._name)
        self._take_variables(environment)
        self._take_command(program)
        if sys.__stdout__ and not sys.__stdout__.closed and not sys.__stdout__.write_through:
            sys.__stdout__.reconfigure(line_buffering=os.isatty(1))
        self._imports.watch.seeds.renew()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)
            process.ORIGINAL_DIR = program.directory  # type: ignore[attr-defined]
        _signal.set_wakeup_fd(self._wakeup)
        for number, handler, action in self._handlers:
            _signal.signal(number, _signal.SIG_DFL if handler is None else handler)
            libc.sigaction(number, action, None)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)
        self._thread_pools.fit()  # Only now, as new threads inherit the mask.

    def _take_variables(self, environment: dict[bytes, bytes]) -> None:
        """Only what differs: that keeps what the interpreter and the imports have set."""
        for name in self._environment.keys() - environment.keys():
            os.environb.pop(name, None)
        for name, value in environment.items():
            if self._environment.get(name) != value:
                os.environb[name] = value

    def _take_command(self, program: RankProgram) -> None:
        sys.argv = self._imports.kept_argv() or []
        sys.argv[:] = program.argv
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = program.command
        before = self._imports.ahead_of_program
        sys.path[before:before] = program.first_path
        for entry, finder in list(sys.path_importer_cache.items()):
            if finder is None:  # The folder may be there by now.
                del sys.path_importer_cache[entry]
