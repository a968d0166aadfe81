"""--timeout and --stall-timeout: when one passes, see where the ranks are, and then end the job."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyrun.orted.head import machine
from pyrun.orted.head.machine import State
from pyrun.orted.running import background, log
from pyrun.protocol.errors import TIMED_OUT, PyrunError
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind

if TYPE_CHECKING:
    from pyrun.orted.head.run import Run

_Pending = asyncio.TimerHandle | asyncio.Task[None]


class TimeLimits:
    """Made at a submission's first launch. `timeout` covers all of its attempts together."""

    def __init__(self, run: "Run", handle: Callable[[machine.Event], None]) -> None:
        self._run, self._spec, self._handle = run, run.spec, handle
        self._stacks: list[Record] = []
        self._pending: dict[FailureKind, _Pending] = {}
        if run.spec.timeout:
            self._after("timeout", run.spec.timeout, self._time_is_up)

    def begin_attempt(self) -> None:
        if self._spec.stall_timeout:
            self._run.streams.last_output = time.monotonic()
            self._check_stall()

    def end_attempt(self) -> list[Record]:
        """Returns the stacks that were taken in it."""
        self._cancel("stall")
        if self._run.machine.state is State.DONE:
            self._cancel("timeout")
        stacks, self._stacks = self._stacks, []
        return stacks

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

    def _cancel(self, kind: FailureKind) -> None:
        if pending := self._pending.pop(kind, None):
            pending.cancel()
