"""A shepherd's spawner that forks. Each child raises Forked with its program and environment."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import stat

from ..descriptors import close_all_but
from ..spawn import Forked, Spawner
from .libraries import libc
from .program import RankProgram

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ALL_SIGNALS = _signal.valid_signals()
_F_GETFL = 3


class ForkingSpawner(Spawner):
    """Its further settings are "programs", one for each app, and "printed", what the imports wrote
    to stdout and stderr.

    `inherited` are the descriptors that the imports opened, and which stream each is a copy of.
    """

    def __init__(self, settings: dict[str, Any], inherited: dict[int, int | None]) -> None:
        super().__init__(settings)
        self.reusable = False
        self._programs = {app: RankProgram(*each) for app, each in settings["programs"].items()}
        self._forkable = {app: program.read() for app, program in self._programs.items()}
        self._printed = settings["printed"]
        self._inherited = inherited

    def start(self, environment: dict[bytes, bytes], descriptors: list[tuple[int, int]]) -> int:
        if not self._forkable[self._app]:
            return super().start(environment, descriptors)
        # We survive SIGTERM. Blocked, it waits until the child has the handlers of a rank.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        _set_group(pid)
        if pid:
            return pid
        self._arrange(descriptors)
        program = self._programs[self._app]
        if at := self._local_rank_at.get(self._app):
            for words in program.argv, program.command:
                words[at] += environment[b"PYRUN_LOCAL_RANK"].decode()
        raise Forked(program, environment)

    def _arrange(self, descriptors: list[tuple[int, int]]) -> None:
        for descriptor, number in descriptors:
            os.dup2(descriptor, number)
        for number, stream in self._inherited.items():
            if stream is not None:
                os.dup2(stream, number, os.get_inheritable(number))
            else:
                _reopen(number)
        close_all_but(*self._inherited, *(number for _, number in descriptors))
        for number, text in enumerate(self._printed, 1):
            while text:
                text = text[os.write(number, text) :]


def _reopen(descriptor: int) -> None:
    """Give this rank a position of its own in a file that an import opened."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    try:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        flags = libc.fcntl(descriptor, _F_GETFL) & ~os.O_NOFOLLOW
        own = os.open(f"/proc/self/fd/{descriptor}", flags)
    except OSError:
        return  # Its mode has changed since.
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, descriptor, os.get_inheritable(descriptor))
    os.close(own)


def _set_group(pid: int) -> None:
    """Both sides do this, so that the group is there whichever runs first."""
    try:
        os.setpgid(pid, pid)
    except OSError:
        pass  # The rank has already become another program, or left for a session of its own.
