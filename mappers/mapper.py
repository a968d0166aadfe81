"""What a mapper is, for the built-in ones and for other packages'.

A mapper decides one thing: which node each rank of an app goes to. Hosts and slots are worked out
before it runs; binding, ranking and GPUs follow, and its answer is checked against the limits.
"""

from pyrun.mappers.components import Framework
from pyrun.mappers.rules import Rules
from pyrun.mappers.slots import Room
from pyrun.protocol.placement import Placement, Policy
from pyrun.protocol.record import Record

__all__ = ["MAPPERS", "AppRequest", "Counts", "Mapper", "Policy", "RankOrder", "Room"]


class AppRequest(Record):
    """One app to place."""

    placement: Placement
    rules: Rules
    index: int  # Which app of the placement it is.
    rooms: list[Room]  # Its hosts, in order.
    count: int = 0
    first_rank: int = 0


class Counts(Record):
    """How many ranks each room gets. The ranking policy numbers them."""

    per_room: list[int]


class RankOrder(Record):
    """For each rank in turn, the index of its room."""

    rooms: list[int]


class Mapper:
    def bid(self, policy: Policy, /) -> int | str:
        """A priority (the built-in mappers bid 10), or the reason why it cannot serve."""
        raise NotImplementedError

    def place(self, app: AppRequest) -> Counts | RankOrder:
        """Place `app.count` ranks. If fewer fit, place those: the refusal is worded for you."""
        raise NotImplementedError

    def natural_count(self, app: AppRequest) -> int | None:
        """How many ranks an app has without -n. None is one for each slot."""
        return None


MAPPERS: Framework[Mapper] = Framework(
    "mapper",
    "pyrun.mappers",
    "--mapper",
    {
        "round-robin": "pyrun.mappers.built_in:RoundRobin",
        "hydra": "pyrun.mappers.built_in:Dealt",
        "ppr": "pyrun.mappers.built_in:PerResource",
        "cpu-list": "pyrun.mappers.built_in:CpuList",
        "seq": "pyrun.mappers.built_in:Sequential",
        "rankfile": "pyrun.mappers.built_in:RankFile",
    },
)
