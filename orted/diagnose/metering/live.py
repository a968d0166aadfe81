"""For `pyorted top --ranks`: any job is sampled, but only for as long as somebody keeps asking."""

import asyncio
from contextlib import suppress

from pyrun.orted.diagnose.metering.watch import UsageWatch
from pyrun.orted.diagnose.observed import ObservedJob, ObservedNode
from pyrun.protocol.status import PartUsage

_PATIENCE = 2.0  # Seconds, after which the last sample's figures must do.


class LiveWatches:
    def __init__(self, daemon: ObservedNode) -> None:
        self._daemon = daemon
        self._loop = asyncio.get_running_loop()
        self._watches: dict[int, tuple[ObservedJob, UsageWatch]] = {}
        self._expiry: asyncio.TimerHandle | None = None

    async def sample(self, seconds: float) -> None:
        """Take a sample of every job now, and go on for that long."""
        jobs = self._daemon.local_jobs
        for number, (job, watch) in list(self._watches.items()):
            if jobs.get(number) is not job:  # It has ended, or been restarted.
                del self._watches[number]
                watch.close()
        for number in jobs.keys() - self._watches.keys():
            job = jobs[number]
            self._watches[number] = job, UsageWatch(job, self._daemon.now)
        if not self._expiry or self._expiry.when() < self._loop.time() + seconds:
            if self._expiry:
                self._expiry.cancel()
            self._expiry = self._loop.call_later(seconds, self._expire)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await asyncio.gather(*(watch.sample() for _, watch in self._watches.values()))

    def with_figures(self, part: PartUsage) -> PartUsage:
        if part.job not in self._watches:
            return part
        meter = self._watches[part.job][1].meter
        ranks = [
            rank.replace(figures=own.figures()) if (own := meter.ranks.get(rank.rank)) else rank
            for rank in part.ranks
        ]
        return part.replace(ranks=ranks, blind=meter.blind)

    def _expire(self) -> None:
        self._expiry = None
        while self._watches:
            self._watches.popitem()[1][1].close()
