"""Getting each signal to a job's ranks on this node once, whoever else may deliver it.

Slurm signals a step in one of two ways, by the site's choice: every process in it, or only the
task, which is our daemon (the default with proctrack/cgroup). The shepherd is the witness: if it
got the signal, so did the ranks. The pyrun command may get the same signal a moment earlier or
later, and pass it on. So in a step each signal is held briefly, and dropped if it came another way.
"""

import asyncio
from collections.abc import Callable

from pyrun.orted.inside.signals import JOB_CONTROL
from pyrun.orted.system.scope import Scope

HOLD = 0.5  # Seconds within which Slurm's copies of one signal have all arrived.


class RankSignals:
    def __init__(self, scope: Scope, deliver: Callable[[int, bool], None], in_step: bool) -> None:
        """`deliver` gets a signal, and whether it is to end the job."""
        self._scope = scope
        self._deliver = deliver
        self._in_step = in_step
        self._loop = asyncio.get_running_loop()
        self._witnessed: dict[int, float] = {}  # When the shepherd last got each signal,
        self._from_step: dict[int, float] = {}  # and when the daemon did.
        self._forwarded: dict[int, float] = {}
        self._stopped = False

    def witnessed(self, number: int) -> None:
        self._witnessed[number] = self._loop.time()

    def from_step(self, number: int) -> None:
        self._from_step[number] = self._loop.time()
        self._send(number, False, self._witnessed)

    def forward(self, number: int) -> None:
        """In a step, pyrun may get one signal both from Slurm and from the script's trap."""
        now = self._loop.time()
        held = self._in_step and number not in JOB_CONTROL
        if not held or self._forwarded.get(number, -HOLD) <= now - HOLD:
            self._forwarded[number] = now
            self._send(number, False, self._witnessed, self._from_step)

    def stop(self, number: int) -> None:
        """Only the first counts: another would cut short the saving that it has begun."""
        if not self._stopped:
            self._stopped = True
            self._send(number, True, self._witnessed)

    def _send(self, number: int, stopping: bool, *other_ways: dict[int, float]) -> None:
        since = self._loop.time() - HOLD

        def unless_had() -> None:
            if all(way.get(number, since) <= since for way in other_ways):
                self._deliver(number, stopping)

        if self._in_step and number not in JOB_CONTROL:
            self._scope.call_later(HOLD, unless_had)
        else:
            unless_had()
