"""When the command stops waiting for a job that should end, because a daemon is stuck.

The head keeps the time limit and the grace period. This only notices that it has failed to. There
is no I/O here, and the time is what `tick` has been told of, so that a suspension does not count.
"""

import math
from typing import Literal

from pyrun.protocol.job import JobSpec

TICK = 0.25
PATIENCE = 5.0  # Seconds: for the head's answer, and for ranks to die of SIGKILL.
_PROBE_INTERVAL = 1.0
_STALL = 1.0  # Seconds in one write, after the grace period, that make us give up the output.

Diagnosis = Literal[
    "probe",  # Ask the head something, to see that it answers.
    "quiet",  # Our own head is slow to answer, but its ranks still have time to save.
    "head",  # The head does not answer.
    "node",  # The head answers, but SIGKILL has not ended the job.
    "output",  # Nobody reads what we write.
]


class Watchdog:
    """One thread tells it what it hears from the head, and another calls `tick`."""

    def __init__(self, spec: JobSpec, own_head: bool) -> None:
        self._spec, self._own_head = spec, own_head
        self._now = self._answered = self._news = self._probed = 0.0
        self._writing_since: float | None = None
        self._signalled = False
        # When the job is to begin ending, when its grace period is over, and when it must be gone.
        self._ending = self._killing = self._gone = math.inf

    @property
    def needs_ticks(self) -> bool:
        return self._signalled or bool(self._spec.timeout)

    def launched(self) -> None:
        if self._spec.timeout:
            from pyrun.protocol.stacks import TIME_LIMIT

            self._end_at(self._now + self._spec.timeout, for_stacks=TIME_LIMIT)

    def interrupted(self, kill: bool) -> None:
        self._signalled = True
        self._end_at(self._now)
        if kill:
            self._killing, self._gone = min(self._killing, self._now), min(self._gone, self._now)

    def heard(self, news: bool) -> None:
        """`news` is any message but the answer to a probe."""
        self._answered = self._now
        if news:
            self._news = self._now

    def writing(self, now_writing: bool) -> None:
        """While we write, we do not read what the head says."""
        if not now_writing and self._writing_since not in (None, self._now):
            self.heard(news=True)
        self._writing_since = self._now if now_writing else None

    def tick(self, elapsed: float) -> Diagnosis | None:
        self._now = now = self._now + min(elapsed, 4 * TICK)
        if now < self._ending:
            return None
        if (since := self._writing_since) is not None:
            stalled = self._signalled and now > max(since, self._killing) + _STALL
            return "output" if stalled else None
        silence = now - max(self._answered, self._ending)
        if now > max(self._gone, self._news) + PATIENCE:
            return "head" if silence > PATIENCE / 2 else "node"
        # Giving up our own head kills the ranks. A resident one still gives them their time.
        spared = self._own_head and now < self._killing
        if silence > PATIENCE and not spared:
            return "head"
        if now < self._probed + _PROBE_INTERVAL:
            return None
        self._probed = now
        return "quiet" if spared and silence > _PROBE_INTERVAL * 2 else "probe"

    def _end_at(self, when: float, for_stacks: float = 0.0) -> None:
        grace = self._spec.grace
        self._ending = min(self._ending, when)
        self._killing = min(self._killing, when + grace)
        if grace != JobSpec.grace or "SLURM_JOB_ID" not in self._spec.env:  # Slurm may give more.
            self._gone = min(self._gone, when + for_stacks + 2 * grace)  # Ranks, then helpers.
