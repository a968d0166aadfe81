"""What the user and the scheduler said about where ranks go, and what the nodes have to offer.

A `Placement` is complete: files and variables have been read, and words parsed, by the client.
"""

from collections.abc import Sequence
from itertools import groupby, islice

from pyrun.protocol.hostlist import expand, fold
from pyrun.protocol.record import Record
from pyrun.protocol.topology import Topology

MAX_RANKS = 1 << 24


class Host(Record):
    name: str
    slots: int | None = None  # None: nobody stated it.
    user: str | None = None
    port: int | None = None
    max_slots: int | None = None  # Not even oversubscribing passes this.
    mentions: int | None = None  # Bare names that stand in for `slots`; None: one for each core.


class HostList(Record):
    """Hosts in order, without repeats, folded for the wire."""

    names: str
    # How many hosts in a row are alike, and then the fields of a `Host` that follow its name.
    runs: list[tuple[int, int | None, str | None, int | None, int | None, int | None]]
    origin: str = ""  # For messages: "-H", a file's name, "the Slurm allocation".

    @classmethod
    def of(cls, hosts: Sequence[Host], origin: str = "") -> "HostList":
        alike = groupby(hosts, lambda h: (h.slots, h.user, h.port, h.max_slots, h.mentions))
        runs = [(len(list(run)), *fields) for fields, run in alike]
        return cls(fold(host.name for host in hosts), runs, origin)

    def unfold(self) -> list[Host]:
        names = iter(expand(self.names))
        return [Host(name, *run[1:]) for run in self.runs for name in islice(names, run[0])]


class AppPlacement(Record):
    count: int | None = None  # None: as many as the policy gives.
    hosts: HostList | None = None  # None: all of the job's.
    sequence: str | None = None  # When mapping by seq: the host of each of its ranks, folded.


class RankEntry(Record):
    """A line of a rank file. Its rank is its index in the placement."""

    host: str
    # Pairs of a package (None: the whole node) and logical CPUs in it (`0-3,7`, or `*` for all).
    cpus: list[tuple[int | None, str]]
    where: str = ""  # File and line, for messages.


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
    openmpi_defaults: bool = False
    mapper: str | None = None  # The component that the user forced.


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

    @property
    def wants_gpus(self) -> bool:
        return bool(self.gpus_per_rank) or self.policy.per_device in ("gpu", "auto")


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
