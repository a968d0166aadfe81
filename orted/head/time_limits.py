"""--timeout and --stall-timeout: when one passes, see where the ranks are, and then end the job.

Also --warn-signal, which comes before --timeout or the end of the Slurm allocation.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyrun.orted.head import machine
from pyrun.orted.head.machine import State
from pyrun.orted.running import background, log
from pyrun.protocol.errors import TIMED_OUT, PyrunError
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind

if TYPE_CHECKING:
    from pyrun.orted.head.run import Run

_ASK_AGAIN = 300.0  # Seconds. An allocation's limit may be changed while it runs.
_Pending = asyncio.TimerHandle | asyncio.Task[None]


class TimeLimits:
    """Made at a submission's first launch. `timeout` covers all of its attempts together."""

    def __init__(self, run: "Run", handle: Callable[[machine.Event], None]) -> None:
        self._run, self._spec, self._handle = run, run.spec, handle
        self._stacks: list[Record] = []
        self._pending: dict[str, _Pending] = {}
        if run.spec.timeout:
            self._after("timeout", run.spec.timeout, self._time_is_up)
        if run.spec.warning:
            self._pending["warning"] = background(self._warn(*run.spec.warning))

    def begin_attempt(self) -> None:
        if self._spec.stall_timeout:
            self._run.streams.last_output = time.monotonic()
            self._check_stall()

    def end_attempt(self) -> list[Record]:
        """Returns the stacks that were taken in it."""
        self._cancel("stall")
        if self._run.machine.state is State.DONE:
            self._cancel("timeout")
            self._cancel("warning")
        stacks, self._stacks = self._stacks, []
        return stacks

    async def _warn(self, number: int, lead: float) -> None:
        from pyrun.protocol.phrases import signal_name

        name, run = signal_name(number), self._run
        own_end = time.time() + (self._spec.timeout or math.inf)
        end = min(own_end, await self._allocation_end() or math.inf)
        if end == math.inf or end - lead < time.time():
            # Sent now, it would kill the ranks before they had their handlers.
            why = "no --timeout, and no end of a Slurm allocation is known"
            why = why if end == math.inf else f"only {end - time.time():.0f} s"
            run.tell(Notice(f"--warn-signal will not send {name}: the job has {why}."))
            return
        while (left := end - lead - time.time()) > 0:
            await asyncio.sleep(min(left, _ASK_AGAIN))
            end = min(own_end, await self._allocation_end() or end)
        run.tell(Notice(f"Sending {name} to the ranks: {end - time.time():.0f} s are left."))
        run.forward(number)

    async def _allocation_end(self) -> float | None:
        if not (job := os.environ.get("SLURM_JOB_ID") or self._spec.env.get("SLURM_JOB_ID")):
            return None
        from pyrun.orted.head.slurm import job_state

        if state := await asyncio.to_thread(job_state, job):
            return state.end_time
        stated = self._spec.env.get("SLURM_JOB_END_TIME", "")  # As it was at the job's start.
        return float(stated) if stated.isdecimal() else None

    def _time_is_up(self) -> None:
        self._handle(machine.OutOfTime())
        if self._run.machine.state is State.WAITING or self._run.alive():
            self._pass("timeout", f"The job passed its time limit of {self._spec.timeout:g} s.")

    def _check_stall(self) -> None:
        assert self._spec.stall_timeout
        if (left := self._spec.stall_timeout - self._run.streams.silence()) > 0:
            self._after("stall", left, self._check_stall)
        elif self._run.alive():
            self._pass("stall", f"The job printed nothing for {self._spec.stall_timeout:g} s.")

    def _pass(self, kind: FailureKind, detail: str) -> None:
        failure = Failure(kind, TIMED_OUT, time.time(), self._run.root.id, detail=detail)
        self._pending[kind] = background(self._end_job(failure))

    async def _end_job(self, failure: Failure) -> None:
        from pyrun.orted.head.stacks import take_stacks

        run = self._run
        try:
            if run.machine.state is State.RUNNING:  # Else they are being stopped already.
                run.step("Taking the ranks' stacks")
                asked = (take_stacks(run.head, job) for job in run.alive())
                self._stacks = [*await asyncio.gather(*asked)]
        except PyrunError as error:
            log(f"Cannot take the stacks of job {run.root.id}. {error}")
        self._handle(machine.Fault(failure))

    def _after(self, kind: FailureKind, delay: float, then: Callable[[], None]) -> None:
        self._pending[kind] = asyncio.get_running_loop().call_later(delay, then)

    def _cancel(self, kind: str) -> None:
        if pending := self._pending.pop(kind, None):
            pending.cancel()
