"""--ship and --fetch as the `pyrun` command has them: to its directory, and with a progress bar."""

import os
from collections.abc import Callable

from pyrun.client.request import directory_if_any
from pyrun.client.shipping import refuse_fetching
from pyrun.client.transfers import Transfers
from pyrun.launcher.display.messages import say
from pyrun.launcher.display.progress import ProgressBar
from pyrun.launcher.invocation import Invocation
from pyrun.protocol import client
from pyrun.protocol.job import JobSpec
from pyrun.protocol.phrases import note_text
from pyrun.protocol.record import Record


class CommandTransfers(Transfers):
    def __init__(self, spec: JobSpec, invocation: Invocation, bar: ProgressBar) -> None:
        self._told = False  # Where the results are, by the head.
        self._bar = bar
        home = directory_if_any(invocation.caller.environ if invocation.caller else os.environ)
        if invocation.meeting:
            refuse_fetching(spec, "One copy of several")
            home = ""
        super().__init__(spec, home, bar.update)

    def feed(self, message: Record | None, send: Callable[[Record], None]) -> None:
        super().feed(message, send)
        if isinstance(message, client.Finished):
            self._told = True
            self.close()

    def close(self) -> None:
        super().close()
        self._bar.erase(for_good=True)
        for note in [] if self._told else self.whereabouts():
            say(note_text(note))
