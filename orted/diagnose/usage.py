"""Measuring, from /proc, what each job and each rank on this node uses."""

import os
import time
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from pyrun.orted.diagnose.observed import (
    ObservedJob,
    ObservedNode,
    ObservedRank,
)
from pyrun.orted.inside.descendants import children_by_parent, stat_of
from pyrun.orted.system import procfs
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.status import Measure, NodeUsage, PartUsage, RankUsage

if TYPE_CHECKING:
    from pyrun.orted.diagnose.metering.live import LiveWatches

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_STATES = {"R": "running", "T": "stopped", "t": "stopped", "Z": "exited", "X": "exited"}


class _Process(NamedTuple):
    state: str
    cpu: float  # With that of the children that it has reaped, so that a family's sum never falls.
    memory: int


def _read(pid: int) -> _Process:
    if not (fields := stat_of(pid)):
        return _Process("exited", 0.0, 0)
    ticks, pages = sum(map(int, fields[11:15])), int(fields[21])
    return _Process(_STATES.get(fields[0].decode(), "sleeping"), ticks / _TICKS, pages * _PAGE)


class _Snapshot:
    def __init__(self) -> None:
        self._children = children_by_parent()
        self._processes: dict[int, _Process] = {}

    def family(self, pid: int) -> list[_Process]:
        """A process, and then all below it."""
        pids = [pid]
        for each in pids:
            pids += self._children.get(each, ())
            if each not in self._processes:
                self._processes[each] = _read(each)
        return [self._processes[each] for each in pids]


def _job_usage(local_job: ObservedJob, snapshot: _Snapshot, with_ranks: bool) -> PartUsage:
    family = snapshot.family(pid) if (pid := local_job.shepherd_pid) else []
    ranks = [_rank_usage(rank, snapshot) for rank in local_job.ranks.values()] if with_ranks else []
    cpu, memory = sum(each.cpu for each in family), sum(each.memory for each in family[1:])
    return PartUsage(local_job.job, cpu, memory, ranks)


def _rank_usage(rank: ObservedRank, snapshot: _Snapshot) -> RankUsage:
    if rank.exit:
        return RankUsage(rank.rank, rank.pid, "exited", rank.exit.returncode)
    if not rank.pid:
        return RankUsage(rank.rank, None, "starting")
    family = snapshot.family(rank.pid)
    cpu, memory = sum(each.cpu for each in family), sum(each.memory for each in family)
    # A wrapper script sleeps while its program works.
    state = "running" if any(each.state == "running" for each in family) else family[0].state
    return RankUsage(rank.rank, rank.pid, state, None, round(cpu, 2), memory)


def _memory() -> tuple[int, int]:
    lines = procfs.read("/proc/meminfo").splitlines()
    sizes = {name: int(size) << 10 for name, size, *_ in map(str.split, lines)}
    return sizes["MemTotal:"], sizes["MemAvailable:"]


def _measure(daemon: ObservedNode, with_ranks: bool) -> NodeUsage:
    local_jobs = []
    if daemon.local_jobs:
        snapshot = _Snapshot()
        local_jobs = [_job_usage(each, snapshot, with_ranks) for each in daemon.local_jobs.values()]
    return NodeUsage(daemon.name, time.monotonic(), os.getloadavg()[0], *_memory(), local_jobs)


def install(daemon: ObservedNode) -> None:
    @cache
    def live_watches() -> "LiveWatches":
        from pyrun.orted.diagnose.metering.live import LiveWatches

        return LiveWatches(daemon)

    async def measure(request: Measure, _call: Incoming) -> NodeUsage:
        if not request.watch:
            return _measure(daemon, request.ranks)
        await live_watches().sample(request.watch)
        usage = _measure(daemon, request.ranks)
        return usage.replace(parts=list(map(live_watches().with_figures, usage.parts)))

    daemon.exchange.handle(Measure, measure)
