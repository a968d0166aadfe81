"""What the user and the scheduler said about where ranks go, and what the nodes have to offer.

A `Placement` is complete: files and variables have been read, and words parsed, by the client.
"""

from collections.abc import Sequence
from itertools import groupby, islice
from typing import Literal

from pyrun.protocol.hostlist import expand, fold
from pyrun.protocol.record import Record
from pyrun.protocol.topology import Topology

MAX_RANKS = 1 << 24
DEFAULTS = ("pyrun", "openmpi", "hydra", "pals", "torchrun")  # Whose meanings options have.


class Host(Record):
    name: str
    slots: int | None = None  # None: nobody stated it.
    user: str | None = None
    port: int | None = None
    max_slots: int | None = None  # Not even oversubscribing passes this.
    mentions: int | None = None  # Bare names that stand in for `slots`; None: one for each core.
    binding: str | None = None  # Hydra's binding=, which wins over the job's.


class HostList(Record):
    """Hosts in order, without repeats, folded for the wire."""

    names: str
    # How many hosts in a row are alike, and then the fields of a `Host` that follow its name.
    runs: list[tuple[int, int | None, str | None, int | None, int | None, int | None, str | None]]
    origin: str = ""  # For messages: "-H", a file's name, "the Slurm allocation".

    @classmethod
    def of(cls, hosts: Sequence[Host], origin: str = "") -> "HostList":
        alike = groupby(
            hosts, lambda h: (h.slots, h.user, h.port, h.max_slots, h.mentions, h.binding)
        )
        runs = [(len(list(run)), *fields) for fields, run in alike]
        return cls(fold(host.name for host in hosts), runs, origin)

    def unfold(self) -> list[Host]:
        names = iter(expand(self.names))
        return [Host(name, *run[1:]) for run in self.runs for name in islice(names, run[0])]


class AppPlacement(Record):
    count: int | None = None  # None: as many as the policy gives.
    hosts: HostList | None = None  # None: all of the job's.
    # Folded: when mapping by seq, the host of each rank; when dealing, of each rank of one round.
    sequence: str | None = None


class RankEntry(Record):
    """A line of a rank file. Its rank is its index in the placement."""

    host: str
    # Pairs of a package (None: the whole node) and logical CPUs in it (`0-3,7`, or `*` for all).
    cpus: list[tuple[int | None, str]]
    where: str = ""  # File and line, for messages.


class Pinning(Record):
    """A binding that follows from a rank's number on its node: see mappers/pinning.py."""

    scheme: Literal["listed", "stride", "domains"]
    source: str  # What asked for it, for messages.
    level: str = "core"  # A level, "node" or "platform".
    size: int = 1  # Objects for each rank. With domains, 0 is an even share.
    step_level: str = ""  # With stride: ranks go round homes of `step` such objects.
    step: int = 0
    lists: tuple[str, ...] = ()  # With listed: OS indexes for each rank, folded.
    wraps: bool = True  # Else ranks beyond the lists are not bound.
    order: str = "bunch"  # Of domains; or compact, scatter or spread.
    excluded: str = ""
    cores_if_enough: bool = False  # Slurm's CPUs are cores at some sites, and threads at others.


class Policy(Record):
    """How ranks are placed, bound and numbered. None leaves a choice to the defaults."""

    map_by: str | None = None  # slot, node, a level, seq, rankfile, pe-list or a plug-in's word.
    per_object: int | None = None  # The N of ppr:N:X, with X (node or a level) in `map_by`.
    per_device: str | None = None  # In place of N, for a node: one a "cpu" or "gpu", or "auto".
    span: bool = False
    cpus_per_rank: int | None = None  # PE=n.
    thread_cpus: bool = False  # A CPU is a hardware thread, not a core.
    oversubscribe: bool | None = None
    cpu_list: list[int] = []
    ordered: bool = False
    rank_by: str | None = None  # slot, node, fill, span, or round (the objects of `rank_level`).
    rank_level: str | None = None  # None: the mapping level.
    bind_to: str | None = None  # A level, or none.
    overload: bool = False
    defaults: str = "pyrun"  # One of DEFAULTS.
    mapper: str | None = None  # The component that the user forced.
    pinning: Pinning | None = None  # In place of `bind_to`.

    @property
    def deals(self) -> bool:
        """Whether ranks go round the hosts, each taking its count, for as long as any are left."""
        plain = self.map_by is None or (self.map_by == "node" and bool(self.per_object))
        return plain and self.defaults in ("hydra", "pals")


class GpuLists(Record):
    """The caller's CUDA_VISIBLE_DEVICES and its kin."""

    host: str
    here: dict[str, str]
    # For other hosts, if a scheduler grants each its own GPUs: the lists that the user set.
    elsewhere: dict[str, str] | None = None


class Placement(Record):
    apps: list[AppPlacement] = [AppPlacement()]
    granted: HostList | None = None  # The allocation, or the part of it that the apps name.
    policy: Policy = Policy()
    nnodes: int | None = None  # Use just this many hosts, the first.
    rank_entries: list[RankEntry] = []
    mem_bind: bool = False
    gpus_per_rank: int = 0
    topology: Topology | None = None  # Take every node to be like this, whatever it reports.
    drawn: bool = False  # The map will be drawn, so even an unbound job needs the topologies.
    gpu_lists: GpuLists | None = None
    gpus_per_node: int = 0  # Booked on each node, and shown to all its ranks.
    min_nodes: int | None = None  # So few will do, if there are not `nnodes`.
    compact: bool = False  # It waits, rather than take more nodes than it needs.

    @property
    def pins(self) -> bool:
        lists = (app.hosts for app in self.apps if app.hosts)
        return bool(self.policy.pinning) or any(run[-1] for each in lists for run in each.runs)

    @property
    def wants_gpus(self) -> bool:
        return bool(self.gpus_per_rank or self.gpus_per_node) or self.takes_all_gpus

    @property
    def takes_all_gpus(self) -> bool:
        """With a rank for each GPU, all ranks see them all, and each picks its own."""
        counted = self.gpus_per_rank or self.gpus_per_node
        return not counted and self.policy.per_device in ("gpu", "auto")


class NodeOffer(Record):
    """What a node has, and what other jobs hold of it now."""

    name: str
    cores: int
    threads: int
    slots: int | None = None  # The universe's limit for all its jobs together.
    topology: Topology | None = None
    used_slots: int = 0
    used_cpus: tuple[int, ...] = ()  # OS indexes.
    used_gpus: tuple[int, ...] = ()  # Indexes into the topology's.
    hostname: str = ""
    gpu_aliases: tuple[tuple[str, ...], ...] = ()  # Apart, so that like nodes share a topology.
    quota: int = 0  # The CPUs' worth of time that its cgroup may use; 0 is no limit.

    @property
    def capacity(self) -> int:
        """How many ranks fill it."""
        return min(self.cores, self.quota or self.cores) if self.slots is None else self.slots
