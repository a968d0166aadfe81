"""Who holds which slots, CPUs and GPUs, and which waiting job goes next. No I/O here.

A node's capacity is its stated slots, or else its cores. A job is first mapped as if it were alone,
which is what a plain pyrun would do; if that fails it can never run, and is refused. It starts
there if there is room, or else wherever it fits. One that is larger than a node's capacity gets
that node to itself.

Jobs start in order. Nobody says how long a job will take, so a later one may fill a gap only while
the first is kept waiting by jobs that did not overtake it, or on nodes that the first will not use.
Overtaking thus delays a job by the length of one job at most.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from pyrun.mappers.mapping import map_job
from pyrun.protocol.errors import MappingError, PyrunError
from pyrun.protocol.frames import pack
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import NodeOffer, Placement

_LOOK_AHEAD = 32  # Waiting jobs that are tried for a gap: a long queue must cost no more.
_REMEMBERED = 256  # Maps of the empty universe.

Outcomes = Iterator[tuple[int, JobMap | PyrunError]]


class Ledger:
    """The nodes, each with its capacity as `slots`, and what jobs use of them."""

    def __init__(self, nodes: dict[str, NodeOffer], free: int) -> None:
        self.nodes = nodes
        self.free = free

    def book(self, job_map: JobMap, sign: int, hosts: Iterable[str]) -> None:
        """Take what a job needs on these hosts, or with a sign of -1 give it back."""
        change = set.union if sign > 0 else set.difference
        for host in hosts:
            node, layout = self.nodes[host], job_map.layout_of(host)
            cpus, gpus = node.used_cpus, node.used_gpus
            if layout.taken or layout.gpus or layout.shared_gpus:
                cpus = tuple(sorted(change(set(cpus), job_map.cpus_taken(host))))
                gpus = tuple(sorted(change(set(gpus), job_map.gpus_taken(host))))
            used = node.used_slots + sign * layout.count
            after = self.nodes[host] = NodeOffer(
                host,
                node.cores,
                node.threads,
                node.slots,
                node.topology,
                used,
                cpus,
                gpus,
                node.hostname,
                node.gpu_aliases,
                node.quota,
            )
            self.free += room(after) - room(node)

    def fit(self, placement: Placement, alone: JobMap) -> JobMap | None:
        """A map by which the job can start now, given its map for an empty universe."""
        if all(not self.nodes[h].used_slots or self._has_room(alone, h) for h in alone.hosts):
            return alone
        if alone.size > self.free:
            return None
        if not placement.compact or any(app.hosts for app in placement.apps):
            return self._fit_on(placement, alone, self.nodes)
        roomy = sorted(filter(room, self.nodes.values()), key=room, reverse=True)
        if (needed := len(alone.hosts)) > 1:
            return self._fit_on(placement, alone, {node.name: node for node in roomy[:needed]})
        # The fullest node that has room, so that larger gaps are left for larger jobs.
        tries = (
            node for node in reversed(roomy) if room(node) >= alone.size or not node.used_slots
        )
        maps = (self._fit_on(placement, alone, {node.name: node}) for node in tries)
        return next(filter(None, maps), None)

    def _fit_on(
        self, placement: Placement, alone: JobMap, nodes: dict[str, NodeOffer]
    ) -> JobMap | None:
        try:
            job_map = _map(placement, nodes)
        except PyrunError:
            return None
        # Left to fill all slots, or to oversubscribe, a mapper makes do with what is free.
        whole = job_map.app_sizes == alone.app_sizes
        return job_map if whole and all(self._has_room(job_map, h) for h in job_map.hosts) else None

    def _has_room(self, job_map: JobMap, host: str) -> bool:
        node = self.nodes[host]
        return (
            job_map.count_on(host) <= room(node)
            and (not node.used_cpus or set(node.used_cpus).isdisjoint(job_map.cpus_taken(host)))
            and (not node.used_gpus or set(node.used_gpus).isdisjoint(job_map.gpus_taken(host)))
        )


def _map(placement: Placement, nodes: dict[str, NodeOffer]) -> JobMap:
    """A mapper that breaks, as a plug-in may, costs only the job that it broke on."""
    try:
        return map_job(placement, list(nodes.values()))
    except PyrunError:
        raise
    except Exception as error:
        raise MappingError(
            f"A bug in the mapper failed the job: {error!r}.", "Please report it to its authors."
        ) from error


def room(node: NodeOffer) -> int:
    return max((node.slots or 0) - node.used_slots, 0)


class Queue:
    def __init__(self) -> None:
        self.ledger = Ledger({}, 0)
        self.capacity = 0
        self.waiting: OrderedDict[int, Placement] = OrderedDict()
        self.parked: dict[int, Placement] = {}  # They came first, but were not to start then.
        self._empty: dict[str, NodeOffer] = {}
        self._alone: dict[bytes, JobMap] = {}
        self._last_key: tuple[Placement | None, bytes] = None, b""
        self._running: dict[int, tuple[JobMap, set[str]]] = {}
        self._overtakers: set[int] = set()  # Of the job that is first in line.

    def add_node(self, node: NodeOffer, capacity: int) -> None:
        """The node's own `slots` are a limit for any one job; `capacity` is for all together."""
        self._empty[node.name] = node
        self.ledger.nodes[node.name] = node.replace(slots=capacity)
        self.ledger.free += capacity
        self.capacity += capacity
        self._alone.clear()

    def sort_nodes(self, key: Callable[[str], int]) -> None:
        """Jobs are offered the nodes in this order."""
        names = sorted(self._empty, key=key)
        self._empty = {name: self._empty[name] for name in names}
        self.ledger.nodes = {name: self.ledger.nodes[name] for name in names}
        self._alone.clear()

    def update_node(self, name: str, **changes: object) -> None:
        for nodes in (self._empty, self.ledger.nodes):
            nodes[name] = nodes[name].replace(**changes)
        self._alone.clear()

    def remove_node(self, name: str) -> None:
        if self._empty.pop(name, None):
            node = self.ledger.nodes.pop(name)
            self.ledger.free -= room(node)
            self.capacity -= node.slots or 0
            self._alone.clear()
            for _, hosts in self._running.values():
                hosts.discard(name)  # It may be back, and empty, before the job is released.

    def map_alone(self, placement: Placement) -> JobMap:
        if placement is not self._last_key[0]:  # A client's jobs mostly share one.
            self._last_key = placement, pack(placement)
        key = self._last_key[1]
        if key not in self._alone:
            if not self._empty:
                raise MappingError("The universe has no nodes.", "Wait for one to join.")
            if len(self._alone) >= _REMEMBERED:
                self._alone.clear()
            self._alone[key] = _map(placement, self._empty)
        return self._alone[key]

    def submit(self, job: int, placement: Placement, first: bool = False) -> None:
        self.waiting[job] = placement
        if first:
            self.waiting.move_to_end(job, last=False)
            self._overtakers.clear()

    def place_now(self, job: int, placement: Placement) -> JobMap:
        """For a spawned job, which would wait for ever behind the parent that waits for it."""
        return self.hold(job, _map(placement, self.ledger.nodes))

    def hold(self, job: int, job_map: JobMap) -> JobMap:
        """Book a map that was made without the queue."""
        self._start(job, job_map)
        return job_map

    def release(self, job: int) -> None:
        """A job has ended, or no longer wants to run."""
        if self.waiting and job == next(iter(self.waiting)):
            self._overtakers.clear()
        self.waiting.pop(job, None)
        self.parked.pop(job, None)
        self._overtakers.discard(job)
        if held := self._running.pop(job, None):
            self.ledger.book(held[0], -1, held[1])

    def unpark(self) -> None:
        while self.parked:
            self.submit(*self.parked.popitem(), first=True)

    def advance(self, may_start: Callable[[int], bool] = lambda _: True) -> Outcomes:
        """The jobs that leave the queue now: each with its map, or with why it can never run.

        One that may not start holds up no other: it is parked until `unpark`.
        """
        while self.waiting and (self.ledger.free or not self._running):
            job, placement = next(iter(self.waiting.items()))
            if not may_start(job):
                self.parked[job] = self.waiting.pop(job)
                self._overtakers.clear()
                continue
            outcome = self._try(placement)
            if outcome is None:
                yield from self._fill_gaps(placement, may_start)
                return
            self._overtakers.clear()
            yield self._leave(job, outcome)

    def _fill_gaps(self, first: Placement, may_start: Callable[[int], bool]) -> Outcomes:
        if not self.ledger.free or len(self.waiting) == 1:
            return
        undisturbed = Ledger(dict(self.ledger.nodes), self.ledger.free)
        for job in self._overtakers:
            undisturbed.book(self._running[job][0], -1, self._running[job][1])
        reserved = undisturbed.fit(first, self.map_alone(first)) if self._overtakers else None
        for job, placement in list(islice(self.waiting.items(), 1, _LOOK_AHEAD + 1)):
            # Whoever has heard of one outcome may have withdrawn other jobs, as a sweep does.
            wanted = job in self.waiting and self.ledger.free and may_start(job)
            outcome = self._try(placement) if wanted else None
            if isinstance(outcome, JobMap):
                if reserved and any(reserved.index_of(host) is not None for host in outcome.hosts):
                    continue
                self._overtakers.add(job)
            if outcome is not None:
                yield self._leave(job, outcome)

    def _try(self, placement: Placement) -> JobMap | PyrunError | None:
        try:
            return self.ledger.fit(placement, self.map_alone(placement))
        except PyrunError as error:  # Its nodes were lost while it waited.
            return error

    def _leave(self, job: int, outcome: JobMap | PyrunError) -> tuple[int, JobMap | PyrunError]:
        del self.waiting[job]
        if isinstance(outcome, JobMap):
            self._start(job, outcome)
        return job, outcome

    def _start(self, job: int, job_map: JobMap) -> None:
        self._running[job] = job_map, set(job_map.hosts)
        self.ledger.book(job_map, 1, job_map.hosts)
