"""Daemons on standby for one test."""

import os
import signal
from contextlib import contextmanager, suppress

from . import processes

FLAGS = "--standby", "10m"
_KEPT = ("pyrun-head", "pyrun-shepherd", "pyrun-deputy")
_IN_THEIR_COMMANDS = ("keep_deputies", "inside.shepherd", "warm/boot", "pmix.host")


def named(runner, name):
    return [pid for pid in runner.processes() if processes.name(pid) == name]


def is_kept(pid):
    """Whether a process is one of those that stand by."""
    words = " ".join(processes.argv(pid))
    return processes.name(pid) in _KEPT or any(each in words for each in _IN_THEIR_COMMANDS)


@contextmanager
def standing_by(runner):
    """Gives a runner with --standby. At the end its heads are told to stop."""
    try:
        yield runner.using(*FLAGS)
    finally:
        runner.discard_commands()
        for pid in named(runner, "pyrun-head"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
