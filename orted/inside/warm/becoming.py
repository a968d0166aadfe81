"""Takes on a job's directory, umask, limits and CPUs, and then becomes the user's interpreter.

The interpreter and the libraries that it loads read all of these once, as they start.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from ..spawn import Spawner, Unstartable
from .messages import receive, tell


class _Becoming(Spawner):
    def start(self, environment: dict[bytes, bytes], descriptors: list[tuple[int, int]]) -> int:
        for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        os.execve(*self._command, environment)


def main() -> None:
    if order := receive():
        _, settings, cpus = order
        try:
            _Becoming(settings).spawn(0, {}, cpus, [])
        except Unstartable as error:
            tell("unstartable", *error.args)
