"""Asking all nodes for their topology, which is done only once a map needs it."""

from pyrun.protocol.record import Record
from pyrun.protocol.topology import Topology


class Survey(Record):
    """Down."""


class Topologies(Record):
    """Up: each distinct topology once, with the nodes that have it."""

    kinds: list[tuple[Topology, list[str]]]
