"""A submitted job's output and input, between the tree and its owner, each under credit."""

import asyncio
import signal
from collections.abc import Callable

from pyrun.protocol import client, tree
from pyrun.protocol.record import Record


class Streams:
    def __init__(
        self, job: int, tell: Callable[[Record], None], send: Callable[[Record], None]
    ) -> None:
        """`tell` reaches the owner, and `send` the nodes."""
        self._job, self._tell, self._send = job, tell, send
        self._now = asyncio.get_running_loop().time
        self._attempt = 0
        self._last_output = 0.0
        self._unwritten: dict[int, int] = {}  # By job: what the owner has given no credit for.
        self._orphaned = False
        self._suspended = False
        self._open = False  # The ranks of this attempt can take input.
        self._asked = False
        self._stale = 0  # Answers still to come that are for attempts that have ended.

    def begin(self, job: int, attempt: int) -> None:
        self._job, self._attempt = job, attempt

    def print(self, output: tree.Output) -> None:
        job, _, rank, stream, when, data = output._values()
        self.note_activity()
        self._unwritten[job] = self._unwritten.get(job, 0) + len(data) + tree.OUTPUT_COST
        if self._orphaned:
            self.written(job, self._unwritten[job])
        else:
            self._tell(client.Printed(self._job, job, rank, stream, when, data))

    def written(self, job: int, size: int) -> None:
        if (size := min(size, self._unwritten.get(job, 0))) > 0:
            self._unwritten[job] -= size
            self.note_activity()
            self._send(tree.Credit(job, self._attempt, size))

    def orphan(self) -> None:
        """The owner is gone: output is dropped from now on, so that the job can end."""
        self._orphaned = True
        for job, size in self._unwritten.items():
            self.written(job, size)

    def note_activity(self) -> None:
        """The silence begins anew."""
        self._last_output = self._now()

    def signalled(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGSTOP, signal.SIGCONT):
            self._suspended = number != signal.SIGCONT
            self.note_activity()

    def silence(self) -> float:
        """Seconds without output. Waiting for a slow reader, or being suspended, is none."""
        if self._suspended or any(size >= tree.CLIENT_WINDOW for size in self._unwritten.values()):
            return 0
        return self._now() - self._last_output

    def open_input(self) -> None:
        self._open = True
        self.taken(wanted=True)

    def restart(self) -> None:
        """The owner will give its input again from the start."""
        self._stale += self._asked
        self._open = self._asked = False

    def input(self, data: bytes) -> None:
        if self._stale:
            self._stale -= 1
        elif self._asked:
            self._asked = False
            self._send(tree.Stdin(self._job, self._attempt, data))

    def taken(self, wanted: bool) -> None:
        if wanted and self._open and not self._asked:
            self._asked = True
            self._tell(client.InputWanted(self._job))
