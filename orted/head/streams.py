"""A submission's output and input, between the tree and its client, each under credit."""

import signal
import time
from typing import TYPE_CHECKING

from pyrun.protocol import client, tree
from pyrun.protocol.job import STDIN_NONE

if TYPE_CHECKING:
    from pyrun.orted.head.run import Run


class Streams:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.last_output = 0.0
        self._unwritten: dict[int, int] = {}  # By job: what the client has given no credit for.
        self._orphaned = False
        self._suspended = False
        self._open = False  # The ranks of this attempt can take input.
        self._asked = False
        self._stale = 0  # Answers still to come that are for attempts that have ended.

    def print(self, output: tree.Output) -> None:
        run, (job, _, rank, stream, when, data) = self._run, output._values()
        self.last_output = time.monotonic()
        self._unwritten[job] = self._unwritten.get(job, 0) + len(data) + tree.OUTPUT_COST
        if self._orphaned:
            self.written(job, self._unwritten[job])
        else:
            run.tell(client.Printed(run.ticket, job, rank, stream, when, data))

    def written(self, job: int, size: int) -> None:
        if (size := min(size, self._unwritten.get(job, 0))) > 0:
            self._unwritten[job] -= size
            self.last_output = time.monotonic()
            self._run.head.send(tree.Credit(job, self._run.machine.restarts, size))

    def orphan(self) -> None:
        """The client is gone: output is dropped from now on, so that the job can end."""
        self._orphaned = True
        for job, size in self._unwritten.items():
            self.written(job, size)

    def signalled(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGSTOP, signal.SIGCONT):
            self._suspended, self.last_output = number != signal.SIGCONT, time.monotonic()

    def silence(self) -> float:
        """Seconds without output. Waiting for a slow reader, or being suspended, is none."""
        if self._suspended or any(size >= tree.CLIENT_WINDOW for size in self._unwritten.values()):
            return 0
        return time.monotonic() - self.last_output

    def open_input(self) -> None:
        self._open = self._run.spec.stdin != STDIN_NONE
        self.taken(wanted=True)

    def close_input(self) -> None:
        """The job restarts, and the client will give its input again from the start."""
        self._stale += self._asked
        self._open = self._asked = False

    def input(self, data: bytes) -> None:
        if self._stale:
            self._stale -= 1
        elif self._asked:
            self._asked = False
            self._run.head.send(tree.Stdin(self._run.root.id, self._run.machine.restarts, data))

    def taken(self, wanted: bool) -> None:
        if wanted and self._open and not self._asked:
            self._asked = True
            self._run.tell(client.InputWanted(self._run.ticket))
