"""Measuring, from /proc, what each job and each rank on this node uses."""

import os
import time
from typing import NamedTuple

from pyrun.orted.inside.descendants import children_by_parent
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.local_job import LocalJob, LocalRank
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.status import Measure, NodeUsage, PartUsage, RankUsage

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_STATES = {"R": "running", "T": "stopped", "t": "stopped", "Z": "exited", "X": "exited"}


class _Process(NamedTuple):
    state: str
    cpu: float  # With that of the children that it has reaped, so that a family's sum never falls.
    memory: int


def _read(pid: int) -> _Process:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            fields = stat.read(1024).rpartition(b")")[2].split()
        ticks, pages = sum(map(int, fields[11:15])), int(fields[21])
    except (OSError, IndexError):
        return _Process("exited", 0.0, 0)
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


def _job_usage(local_job: LocalJob, snapshot: _Snapshot, with_ranks: bool) -> PartUsage:
    family = snapshot.family(local_job.shepherd.pid) if local_job.shepherd else []
    ranks = [_rank_usage(rank, snapshot) for rank in local_job.ranks.values()] if with_ranks else []
    cpu, memory = sum(each.cpu for each in family), sum(each.memory for each in family[1:])
    return PartUsage(local_job.job, cpu, memory, ranks)


def _rank_usage(rank: LocalRank, snapshot: _Snapshot) -> RankUsage:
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
    with open("/proc/meminfo") as file:
        sizes = {name: int(size) << 10 for name, size, *_ in map(str.split, file)}
    return sizes["MemTotal:"], sizes["MemAvailable:"]


def install(daemon: Daemon) -> None:
    def measure(request: Measure, call: Incoming) -> None:
        local_jobs = []
        if daemon.local_jobs:
            snapshot = _Snapshot()
            local_jobs = [
                _job_usage(local_job, snapshot, request.ranks)
                for local_job in daemon.local_jobs.values()
            ]
        call.reply(
            NodeUsage(daemon.name, time.monotonic(), os.getloadavg()[0], *_memory(), local_jobs)
        )

    daemon.exchange.handle(Measure, measure)
