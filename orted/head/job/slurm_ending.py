"""Finding out whether it is Slurm that ends a job.

Slurm's SIGTERM reaches the command, the head, the daemons and the ranks in any order, and each
would count as a failure of its own. So at the first sign we ask Slurm, and report one cause.
"""

import os
import signal
import time

from pyrun.orted.head.slurm import job_state
from pyrun.protocol.phrases import name_hosts
from pyrun.protocol.report import Failure, NodeExits

_SPREAD = 1.0  # Seconds by which a rank's end may come before our first sign of the signal.
_WARNING = 3600.0  # SIGTERM so near the allocation's end is `--signal=TERM@N`, or preemption's.


class SlurmEnding:
    def __init__(self, job: int, first_sign: float) -> None:
        self.since = first_sign - _SPREAD  # What fails from now on is an effect.
        self.lost: list[str] = []  # Hosts whose daemons went before their ranks had ended.
        self.time_left = 0.0  # If the signal was a warning of the allocation's end.
        self.will_kill = False  # After its own KillWait, whatever the grace period is.
        self._failure = Failure("interrupt", 128 + signal.SIGTERM, first_sign, job)
        self._detail = ""

    def ask(self, all_daemons_signalled: bool) -> None:
        if self._detail:
            return
        job = os.environ["SLURM_JOB_ID"]
        state = job_state(job) or job_state(job)  # A second SIGTERM may have hit squeue.
        if state and state.ending:
            self._detail, self.will_kill = state.ending, True
        elif all_daemons_signalled and state:
            self._detail = "Slurm cancelled the job's step: it sent that signal to all its nodes."
            if state.end_time and state.end_time - time.time() < _WARNING:
                self.time_left = state.end_time - time.time()
        elif all_daemons_signalled:
            self._detail = "Slurm cancelled the job, or its time ran out."

    def cause(self) -> Failure | None:
        if not self._detail:
            return None
        killed = f" Slurm killed what was left on {name_hosts(self.lost)}." if self.lost else ""
        return self._failure.replace(
            signal=int(signal.SIGTERM), hosts=self.lost, detail=self._detail + killed
        )

    def as_stopped(self, exits: list[NodeExits]) -> list[NodeExits]:
        """Ranks that died of Slurm's signal before their daemon knew of it did not fail."""
        return [
            NodeExits.of(
                node.job,
                node.host,
                (e.replace(stopped=True) if e.ended > self.since else e for e in node.exits()),
            ).replace(usage=node.usage)
            for node in exits
        ]
