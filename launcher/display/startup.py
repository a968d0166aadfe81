"""Showing how far a new head is with starting its daemons."""

import os
import time

from pyrun.launcher.display.messages import STDERR, say, write_text
from pyrun.protocol.channel import Channel
from pyrun.protocol.client import Ready, Starting, Step
from pyrun.protocol.notices import Notice


class StartupProgress:
    def __init__(self, verbose: bool, command: str = "pyrun") -> None:
        self._verbose, self._command = verbose, command
        self._began = time.time()
        self._shown = False

    def count(self, starting: Starting) -> None:
        if os.isatty(STDERR) and not self._verbose:
            self._shown = True
            up = f"{starting.up} of {starting.total} are up"
            write_text(f"\r{self._command}: starting daemons: {up}")

    def step(self, step: Step) -> None:
        say(f"{step.time - self._began:7.3f} s  {step.text}", self._command)

    def erase(self) -> None:
        if self._shown:
            self._shown = False
            write_text("\r\x1b[K")


def await_ready(head: Channel, verbose: bool, command: str = "pyrun") -> None:
    """For a client that has submitted nothing. Raises the reason if the daemons did not start."""
    progress = StartupProgress(verbose, command)
    try:
        while not isinstance(message := head.receive(), Ready):
            if isinstance(message, Starting):
                progress.count(message)
            elif isinstance(message, Step):
                progress.step(message)
            elif isinstance(message, Notice):
                progress.erase()
                say(message.text, command)
    finally:
        progress.erase()
    if message.refusal:
        raise message.refusal.error()
