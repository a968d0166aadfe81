"""When to sample a job's ranks: often at first, and never at more than a set share of one CPU."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from pyrun.orted.diagnose.metering.meter import JobMeter
from pyrun.orted.diagnose.observed import ObservedJob
from pyrun.orted.running import log
from pyrun.orted.system.scope import Scope
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import LimitError
from pyrun.protocol.usage import NodeFigures

if TYPE_CHECKING:
    from pyrun.orted.diagnose.metering.profiler import Profiler

_SHORTEST, _LONGEST = 0.1, 1.0  # Seconds between two visits,
_SHARE_OF_AGE = 0.1  # which grow with the job's age.
# A sample may take a CPU from one rank, for which all others then wait.
_SHARE_OF_A_CPU = 0.0025
_TO_FINISH = 3.0  # Seconds. /proc may hang on a process that waits for a file server.


def harmless_scope() -> Scope:
    """Not the job's own: a bug in measuring it is shown, but must not end it."""
    return Scope(lambda error: log.bug("Sampling a job's ranks failed.", error))


class UsageWatch:
    def __init__(
        self,
        job: ObservedJob,
        clock: Callable[[], float],
        profiler: "Profiler | None" = None,
    ) -> None:
        self.meter = JobMeter(len(job.ranks), clock)
        self._ranks = list(job.ranks.values())
        self._profiler = profiler
        self._turn = asyncio.Lock()
        self._over = asyncio.Event()
        self._task = harmless_scope().create_task(self._watch())

    async def sample(self) -> None:
        await self._visit(True)

    async def finish(self) -> NodeFigures:
        """All the ranks have ended."""
        self._over.set()
        await asyncio.wait([self._task], timeout=_TO_FINISH)
        self._task.cancel()
        return self.meter.figures()

    def close(self) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        began = due = visited = time.monotonic()
        costs = deque([0.0], maxlen=2)  # One alone may be high, as when it finds new processes.
        connected = 0
        while not self._over.is_set():
            pause = min(max((time.monotonic() - began) * _SHARE_OF_AGE, _SHORTEST), _LONGEST)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._over.wait()
            now, before = time.monotonic(), connected
            connected = sum(rank.connected for rank in self._ranks)
            if now >= due or self._over.is_set():
                costs.append(await self._visit(True))
                due, visited = now + min(costs) / _SHARE_OF_A_CPU, now
            elif connected > before or self._profiler or now >= visited + _LONGEST:
                await self._visit(False)
                visited = now
        await self._visit(True)  # The last exits may have come during a visit.

    async def _visit(self, sample: bool) -> float:
        try:
            # The lock is the thread's: it goes on if whoever has asked for it gives up.
            await self._turn.acquire()
            visit = asyncio.ensure_future(in_thread(self.meter.visit, self._ranks, sample))
            visit.add_done_callback(lambda _: self._turn.release())
            cost = await asyncio.shield(visit)
        except LimitError:  # The job has used up its user's processes, which is its own affair.
            return 0.0
        if self._profiler:
            self._profiler.follow(self.meter.ranks.values())
        return cost
