"""Adding up the samples of one job's ranks on this node. It reads /proc, so it runs in a thread."""

import os
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from pyrun.mappers.quota import cpu_quota
from pyrun.orted.diagnose.metering.families import Census, Family, uptime
from pyrun.orted.diagnose.observed import ObservedRank
from pyrun.orted.system import procfs
from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.report import RankExit
from pyrun.protocol.usage import Crowding, NodeFigures, Point, RankFigures, Times

if TYPE_CHECKING:
    from pyrun.orted.diagnose.metering.mpi_time import MpiTime

_MPI_PERIOD = 0.0199  # Seconds of a rank's CPU time. A round one might fall in step with its loop.
_MPI_PERIOD_PER_RANK = 0.00199  # So that a node's samples cost the same at any size.
_MOST_POINTS = 128
_DOUBTFUL = 0.5  # Seconds. The kernel counts a wait for a CPU only when it is over.
_BUSY = 0.4  # The share of the time for which a thread must want a CPU.
_CROWDED = 1.25  # Threads that want to run, for each CPU.
_LASTING, _LASTING_SHARE = 0.5, 0.25  # Seconds, and the share of the job's time.


class RankMeter:
    def __init__(self, rank: int, pid: int) -> None:
        self.rank = rank
        self.family = Family(pid)
        self.ended = False
        self.mpi: MpiTime | None = None
        self.sought_mpi = False
        self.cpu = self.in_mpi = 0.0
        self.memory = self.peak = 0
        self._until = self.family.began  # The time that has been accounted for.
        self._times: Times | None = None
        self._overdrawn = 0.0  # A sample in MPI stands for more time than it may have taken.
        self._doubtful = 0.0  # Recent time that has counted as sleep, and may yet prove otherwise.
        self._delay_share = 0.0  # Lately, of the time in which it did not run.

    def sample(self) -> dict[int, float]:
        """Returns, by thread, the share of the time since the last sample that it wanted a CPU."""
        reading, span = self.family.read(), max(uptime() - self._until, 1e-3)
        self.memory, self.peak = reading.memory, max(self.peak, reading.memory)
        self._account(span, reading.delay)
        return {thread: wanted / span for thread, wanted in reading.demand.items()}

    def end(self, done: RankExit) -> None:
        self.family.end(done.cpu)
        self.ended, self.memory, self.peak = True, 0, max(self.peak, done.peak_memory)
        if self._times:
            # /proc has forgotten its waits, so the last stretch is taken to be like the one before.
            span = max(done.ended - done.started - self._times.total, 0)
            self._account(span, self._delay_share * max(span - (self.family.cpu - self.cpu), 0))
        self.cpu = max(self.cpu, self.family.cpu)

    def figures(self) -> RankFigures:
        period = self.mpi.period if self.mpi else 0.0
        return RankFigures(self.rank, self.cpu, self.memory, self.peak, self._times, period)

    def _account(self, span: float, delay: float) -> None:
        cpu = max(self.family.cpu - self.cpu, 0)
        in_mpi = min(self.mpi.seconds() - self.in_mpi, span) if self.mpi else 0.0
        work = cpu - in_mpi - self._overdrawn
        work, self._overdrawn = max(work, 0), max(-work, 0)
        # Several threads may have worked, or waited, side by side: they share the rest of the time.
        rest = span - in_mpi
        scale = min((rest + self._doubtful) / (work + delay), 1) if work + delay else 0
        working, no_cpu = work * scale, delay * scale
        asleep = rest - working - no_cpu
        self._doubtful = min(max(self._doubtful + asleep, 0), _DOUBTFUL)
        self._delay_share = no_cpu / (no_cpu + max(asleep, 0)) if no_cpu else 0.0
        so_far = self._times or Times()
        self._times = Times(
            *(so_far.working + working, so_far.in_mpi + in_mpi),
            *(so_far.no_cpu + no_cpu, max(so_far.asleep + asleep, 0)),
        )
        self.cpu, self.in_mpi, self._until = (
            self.cpu + cpu,
            self.in_mpi + in_mpi,
            self._until + span,
        )


class _Crowd(NamedTuple):
    """For how many seconds it has had each number of threads, and each rank."""

    sizes: dict[int, float]
    ranks: dict[int, float]


class JobMeter:
    def __init__(self, size: int, clock: Callable[[], float]) -> None:
        """`size` is the number of its ranks here, and `clock` the head's."""
        self.ranks: dict[int, RankMeter] = {}
        self.blind = ""
        self.cost = 0.0
        self._clock = clock
        allowed = len(os.sched_getaffinity(0))
        self._cpus = min(allowed, cpu_quota() or allowed)
        self._mpi_period = max(_MPI_PERIOD, _MPI_PERIOD_PER_RANK * min(size, self._cpus))
        self._wtimes: dict[str, int] = {}
        self._census = Census()
        self._points = [Point(clock(), 0.0, 0.0, 0, 0)]
        self._spacing = 0.0  # Of the points.
        self._began = self._sampled = uptime()
        self._crowds: dict[frozenset[int], _Crowd] = {}  # By the CPUs that they share.

    def visit(self, ranks: Iterable[ObservedRank], sample: bool) -> float:
        """Keep up with new processes and with exits. Returns the CPU time of the `sample`."""
        began, ranks = time.thread_time(), [rank for rank in ranks if rank.pid]
        for rank in ranks:
            if rank.rank not in self.ranks:
                self.ranks[rank.rank] = RankMeter(rank.rank, rank.pid)
            if rank.exit and not self.ranks[rank.rank].ended:
                self.ranks[rank.rank].end(rank.exit)
        if alive := [meter for meter in self.ranks.values() if not meter.ended]:
            self._census.update({meter.family.pid: meter.family for meter in alive})
        for rank in ranks:
            meter = self.ranks[rank.rank]
            if rank.connected and not meter.sought_mpi and not meter.ended:
                self._find_mpi(meter)
            elif meter.mpi:
                meter.mpi.seconds()  # Or its ring would fill up.
        sampling = time.thread_time()
        if sample:
            self._note_crowds({meter.rank: meter.sample() for meter in alive})
            self._add_point()
        self.cost += time.thread_time() - began
        return time.thread_time() - sampling

    def figures(self) -> NodeFigures:
        ranks = [meter.figures() for meter in list(self.ranks.values())]
        return NodeFigures(ranks, self._points, self._crowdings(), self.blind, self.cost)

    def _find_mpi(self, meter: RankMeter) -> None:
        from pyrun.orted.diagnose.metering import mpi_time

        meter.sought_mpi = True
        if not (pid := next(filter(mpi_time.has_mpi, meter.family.members), 0)):
            if os.path.exists(f"/proc/{meter.family.pid}/exe"):  # It has not just ended.
                self.blind = "no shared MPI library was found in the ranks"
            return
        try:
            meter.mpi = mpi_time.MpiTime(pid, self._mpi_period, self._wtimes)
        except ProcessLookupError:
            pass
        except OSError as error:
            self.blind = mpi_time.explain(error)

    def _add_point(self) -> None:
        meters, points = self.ranks.values(), self._points
        memories = [meter.memory for meter in meters]
        cpu, in_mpi = sum(each.cpu for each in meters), sum(each.in_mpi for each in meters)
        point = Point(self._clock(), cpu, in_mpi, sum(memories), max(memories, default=0))
        if len(points) > 1 and points[-1].time - points[-2].time < self._spacing:
            point = _joined(points.pop(), point)
        points.append(point)
        if len(points) > _MOST_POINTS:
            self._points = [points[0], *map(_joined, points[1::2], points[2::2])]
            self._spacing = (point.time - points[0].time) / len(self._points)

    def _note_crowds(self, demands: dict[int, dict[int, float]]) -> None:
        span, self._sampled = uptime() - self._sampled, uptime()
        sharing: dict[frozenset[int], list[tuple[int, float]]] = {}
        for rank, demand in demands.items():
            for thread, share in demand.items():
                if share > _BUSY and (cpus := _cpus_of(thread)):
                    sharing.setdefault(cpus, []).append((rank, min(share, 1)))
        for cpus, threads in sharing.items():
            if sum(share for _, share in threads) > _CROWDED * min(len(cpus), self._cpus):
                crowd = self._crowds.setdefault(cpus, _Crowd({}, {}))
                crowd.sizes[len(threads)] = crowd.sizes.get(len(threads), 0) + span
                for rank in {rank for rank, _ in threads}:
                    crowd.ranks[rank] = crowd.ranks.get(rank, 0) + span

    def _crowdings(self) -> list[Crowding]:
        least = max(_LASTING, _LASTING_SHARE * (self._sampled - self._began))
        crowdings = []
        for cpus, crowd in list(self._crowds.items()):
            if ranks := sorted(rank for rank, seconds in crowd.ranks.items() if seconds >= least):
                threads = max(crowd.sizes, key=crowd.sizes.__getitem__)
                room, one_core = min(len(cpus), self._cpus), cpus <= _core_of(min(cpus))
                crowdings.append(Crowding(ranks, threads, room, one_core, self._cpus))
        return crowdings


def _joined(earlier: Point, later: Point) -> Point:
    memory, largest = max(earlier.memory, later.memory), max(earlier.largest, later.largest)
    return later.replace(memory=memory, largest=largest)


def _cpus_of(thread: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(thread))
    except OSError:
        return frozenset()


def _core_of(cpu: int) -> set[int]:
    siblings = procfs.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return set(expand_numbers(siblings.strip() or str(cpu)))
