"""An attempt that is ending: telling the user why, and whom pyrun waits for; and asking Slurm."""

import asyncio
import os
import signal
from collections.abc import Callable

from pyrun.orted.head.job.machine import Event, GraceExpired, JobMachine, Overruled, Phase
from pyrun.orted.head.job.scope import JobScope
from pyrun.orted.head.job.slurm_ending import SlurmEnding
from pyrun.orted.inside.orders import SLOW_HELPERS
from pyrun.orted.node.signal_relay import HOLD
from pyrun.protocol.job import JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import headline, name_commands, name_hosts, ranks_on
from pyrun.protocol.record import Record
from pyrun.protocol.report import NodeExits
from pyrun.protocol.tree import SlowToEnd

_BRIEF = 0.5  # A job that is over this soon after a failure has its report to tell of it.
_ALL_NODES = 0.25  # For them to say whom they wait for.


class Ending:
    def __init__(
        self,
        job: int,
        spec: JobSpec,
        machine: JobMachine,
        scope: JobScope,
        handle: Callable[[Event], None],
        tell: Callable[[Record], None],
        has_nodes: Callable[[], bool],
    ) -> None:
        """`has_nodes` says whether the universe has any left to offer."""
        self._job, self._grace, self._machine, self._scope = job, spec.grace, machine, scope
        self._to_batch_log = 2 in spec.batch_log  # Whose reader has no Ctrl-C to press.
        self._handle, self._tell, self._has_nodes = handle, tell, has_nodes
        self._now = asyncio.get_running_loop().time
        self._seen = 0  # Of the attempt's failures.
        self._kill_at: float | None = None
        self._slow: list[SlowToEnd] = []
        self._slurm: SlurmEnding | None = None

    def note_failures(self) -> None:
        in_slurm, failures = "SLURM_JOB_ID" in os.environ, self._machine.attempt.failures
        if failures and not self._seen:
            self._scope.after("cause", _BRIEF + HOLD * in_slurm, self._tell_cause)
        for failure in failures[self._seen :] if in_slurm else ():
            if failure.kind == "node" or failure.status == 128 + signal.SIGTERM:
                if not self._slurm:
                    self._slurm = SlurmEnding(self._job, failure.time)
                    self._scope.after("slurm", HOLD, self.ask_slurm)
                if failure.kind == "node" and failure.ranks:
                    self._slurm.lost += failure.hosts
        self._seen = len(failures)

    def note_slow(self, report: SlowToEnd) -> None:
        if not self._slow:
            self._scope.after("slow", _ALL_NODES, self._tell_slow)
        self._slow.append(report)

    def start_grace(self, seconds: float) -> None:
        self._kill_at = self._now() + seconds
        self._scope.after("grace", seconds, self._handle, GraceExpired())

    def ask_slurm(self) -> None:
        if not self._slurm:
            return
        self._slurm.ask(not self._has_nodes() and not self._slurm.lost)
        if cause := self._slurm.cause():
            self._handle(Overruled(cause, self._slurm.since))
            # The user asked Slurm for that much time, unless --grace says otherwise.
            if self._slurm.time_left > self._grace == JobSpec.grace:
                self.start_grace(self._slurm.time_left)

    def finish(self, exits: list[NodeExits]) -> list[NodeExits]:
        """The attempt is over. Returns its ranks' exits as they are to be reported."""
        self._scope.cancel("cause", "slurm", "slow", "grace")
        return self._slurm.as_stopped(exits) if self._slurm and self._slurm.cause() else exits

    def _tell_cause(self) -> None:
        """The report has to wait for the last rank. This does not."""
        cause = self._machine.verdict()[0]
        if self._machine.attempt.alive and (cause.kind != "interrupt" or cause.detail):
            title, going_on = headline(cause, self._job), self._machine.phase is Phase.RUNNING
            then = "The other ranks go on." if going_on else "Stopping the job."
            sentences = f"{title}." * bool(title), cause.detail, then
            self._tell(Notice(" ".join(filter(None, sentences))))

    def _tell_slow(self) -> None:
        left = self._kill_at - self._now() if self._kill_at else self._grace - SLOW_HELPERS
        if self._machine.attempt.alive and self._machine.phase is not Phase.KILLING:
            whom = ", and for ".join(_awaited(self._slow, self._job))
            waiting = f"Waiting up to {max(left, 1):.0f} s more (--grace) for {whom}."
            if self._slurm and self._slurm.will_kill:
                waiting += " Slurm kills them sooner if its KillWait is shorter."
            if not self._to_batch_log:
                waiting += " A second Ctrl-C kills at once."
            self._tell(Notice(waiting))


def _awaited(reports: list[SlowToEnd], job: int) -> list[str]:
    whom = []
    for number in sorted({each.job for each in reports if each.ranks}):
        own = [each for each in reports if each.job == number and each.ranks]
        ranks = [rank for each in own for rank in each.ranks]
        whom.append(ranks_on(ranks, [each.host for each in own], number, job))
    if helping := [each for each in reports if each.helpers]:
        commands = name_commands([command for each in helping for command in each.helpers])
        hosts = name_hosts([each.host for each in helping])
        whom.append(f"{commands}, which ranks on {hosts} left running")
    return whom
