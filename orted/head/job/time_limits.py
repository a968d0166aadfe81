"""--timeout and --stall-timeout: when one passes, see where the ranks are, and then end the job.

Also --warn-signal, which comes before --timeout or the end of the Slurm allocation.
"""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from pyrun.orted.head.job.machine import LAUNCHED, Event, Fault, JobMachine, OutOfTime, Phase
from pyrun.orted.head.job.scope import JobScope
from pyrun.orted.head.job.streams import Streams
from pyrun.orted.running import log
from pyrun.protocol.errors import TIMED_OUT, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind

if TYPE_CHECKING:
    from pyrun.orted.head.slurm import SlurmJob

_ASK_AGAIN = 300.0  # Seconds. An allocation's limit may be changed while it runs.
_LOOK = 1.0  # At most, between two looks for a stall.
_LATE = 0.5  # A look that comes so late shows that we were suspended, and perhaps the ranks too.


class TimeLimits:
    """Made at a job's first launch. `timeout` covers all of its attempts together."""

    def __init__(
        self,
        job: int,
        spec: JobSpec,
        machine: JobMachine,
        scope: JobScope,
        streams: Streams,
        elapsed: float,
        handle: Callable[[Event], None],
        tell: Callable[[Record], None],
        forward: Callable[[int], None],
        take_stacks: Callable[[], Awaitable[list[Record]]],
    ) -> None:
        self._job, self._spec, self._machine = job, spec, machine
        self._scope, self._streams = scope, streams
        self._handle, self._tell, self._forward = handle, tell, forward
        self._take_stacks = take_stacks
        self._stacks: list[Record] = []
        self._time_left = (spec.timeout or math.inf) - elapsed
        if spec.timeout:
            scope.after("timeout", self._time_left, self._time_is_up)
        if spec.warning:
            scope.start("warning", self._warn(*spec.warning))

    def begin_attempt(self) -> None:
        if self._spec.stall_timeout:
            self._scope.start("stall", self._watch_for_stall(self._spec.stall_timeout))

    def end_attempt(self) -> list[Record]:
        """Returns the stacks that were taken in it."""
        self._scope.cancel("stall")
        stacks, self._stacks = self._stacks, []
        return stacks

    def _time_is_up(self) -> None:
        self._handle(OutOfTime())
        if self._machine.phase not in LAUNCHED or self._machine.attempt.alive:
            detail = f"The job passed its time limit of {self._spec.timeout:g} s."
            self._scope.start("timeout", self._end_job("timeout", detail))

    async def _watch_for_stall(self, limit: float) -> None:
        now = asyncio.get_running_loop().time
        self._streams.note_activity()
        suspended = False
        while True:
            while (left := limit - self._streams.silence()) > 0:
                due = now() + (pause := min(max(left, 0.01), _LOOK))
                await asyncio.sleep(pause)
                if now() > due + _LATE:
                    self._streams.note_activity()
            # Slurm suspends the ranks, but not a head on a login host.
            state = await self._slurm_job()
            was_suspended, suspended = suspended, bool(state and state.suspended)
            if suspended or was_suspended:
                self._streams.note_activity()
            elif self._streams.silence() >= limit:
                break
        if self._machine.attempt.alive:
            await self._end_job("stall", f"The job printed nothing for {limit:g} s.")

    async def _end_job(self, kind: FailureKind, detail: str) -> None:
        failure = Failure(kind, TIMED_OUT, time.time(), self._job, detail=detail)
        try:
            if self._machine.phase is Phase.RUNNING:  # Else they are being stopped already.
                self._stacks = await self._take_stacks()
        except PyrunError as error:
            log(f"Cannot take the stacks of job {self._job}. {error}")
        self._scope.run(self._handle, Fault(failure))

    async def _warn(self, number: int, lead: float) -> None:
        from pyrun.protocol.phrases import signal_name

        name, own_end = signal_name(number), time.time() + self._time_left
        end = min(own_end, await self._allocation_end() or math.inf)
        if end == math.inf or end - lead < time.time():
            # Sent now, it would kill the ranks before they had their handlers.
            why = "no --timeout, and no end of a Slurm allocation is known"
            why = why if end == math.inf else f"only {end - time.time():.0f} s"
            self._tell(Notice(f"--warn-signal will not send {name}: the job has {why}."))
            return
        while (left := end - lead - time.time()) > 0:
            await asyncio.sleep(min(left, _ASK_AGAIN))
            end = min(own_end, await self._allocation_end() or end)
        self._tell(Notice(f"Sending {name} to the ranks: {end - time.time():.0f} s are left."))
        self._forward(number)

    async def _allocation_end(self) -> float | None:
        if state := await self._slurm_job():
            return state.end_time
        stated = self._spec.env.get("SLURM_JOB_END_TIME", "")  # As it was at the job's start.
        return float(stated) if stated.isdecimal() else None

    async def _slurm_job(self) -> "SlurmJob | None":
        if not (job := os.environ.get("SLURM_JOB_ID") or self._spec.env.get("SLURM_JOB_ID")):
            return None
        from pyrun.orted.head.slurm import job_state

        return await asyncio.to_thread(job_state, job)
