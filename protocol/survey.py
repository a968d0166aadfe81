"""Asking all nodes for their topology, which is done only once a map needs it."""

from pyrun.protocol.record import Record
from pyrun.protocol.topology import Topology


class Survey(Record):
    """A call to a daemon, for itself and all below it. Answered by Topologies."""


class Topologies(Record):
    """Each distinct topology once, with the nodes that have it."""

    kinds: list[tuple[Topology, list[str]]]
    gpu_aliases: dict[str, tuple[tuple[str, ...], ...]] = {}  # By node: no two have the same UUIDs.
