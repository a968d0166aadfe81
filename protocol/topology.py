"""A node's hardware, as far as placing ranks needs it.

Objects stand in hwloc's logical order, so an object's index is its logical index. Each is the
sorted OS indexes of its hardware threads, which is what a CPU mask is made of.
"""

from collections.abc import Collection

from pyrun.protocol.record import Record

LEVELS = ("package", "numa", "l3cache", "l2cache", "l1cache", "core", "hwthread")

Objects = tuple[tuple[int, ...], ...]


class Gpu(Record):
    name: str  # What selects it in CUDA_VISIBLE_DEVICES and its kin.
    cpus: tuple[int, ...] = ()  # The hardware threads nearest to it; empty if unknown.
    vendor: str = "nvidia"  # Or amd, or intel.
    aliases: tuple[str, ...] = ()  # What else selects it: its UUID, or its number.
    integrated: bool = False  # A CPU's graphics.
    alone: bool = False  # A process that sees it sees no other: a MIG instance, on older drivers.


class Topology(Record):
    """Equal hardware gives equal values. A level that the node lacks is empty."""

    package: Objects
    numa: Objects
    l3cache: Objects
    l2cache: Objects
    l1cache: Objects
    core: Objects
    hwthread: Objects
    gpus: tuple[Gpu, ...] = ()  # The visible devices: a seat's `gpus` are indexes into this.
    gpus_listed: bool = False  # They are those that a variable lists, not all that there are.

    def objects(self, level: str) -> Objects:
        objects: Objects = getattr(self, level)
        return objects

    def overlapped(self, level: str, cpus: Collection[int]) -> list[int]:
        """The logical indexes of a level's objects that share a hardware thread with `cpus`."""
        wanted = set(cpus)
        return [i for i, each in enumerate(self.objects(level)) if not wanted.isdisjoint(each)]

    def common_level(self, first: Collection[int], second: Collection[int]) -> str | None:
        """The level of the smallest object that holds both sets; None if only the node does."""
        both = {*first, *second}
        holders = [
            (len(each), -depth, level)
            for depth, level in enumerate(LEVELS)
            for each in self.objects(level)
            if both.issubset(each)
        ]
        return min(holders)[2] if holders else None
