"""The placement options as users give them: the Python API's keywords, and what flags turn into.

Nothing here is checked or read yet; `request.read_placement` does that.
"""

from collections.abc import Sequence
from os import PathLike

from pyrun.protocol.placement import Pinning
from pyrun.protocol.record import Record


class AppPlacementOptions(Record):
    """What belongs to one app of a job."""

    np: int | None = None
    hosts: str | Sequence[str] | None = None  # As for -H: "a,b:4" or ["a", "b:4"].
    hostfile: str | PathLike[str] | None = None


class PlacementOptions(Record):
    """What holds for the whole job."""

    map_by: str | None = None
    rank_by: str | None = None
    bind_to: str | None = None
    per_node: int | str | None = None  # Also torchrun's "auto", "cpu" and "gpu".
    nnodes: int | None = None
    cpus_per_rank: int | None = None
    gpus_per_rank: int | None = None
    cpu_list: str | Sequence[int] | None = None
    rankfile: str | PathLike[str] | None = None
    use_hwthreads: bool = False
    oversubscribe: bool | None = None
    mem_bind: str | None = None  # "local" or "none".
    defaults: str | None = None  # One of DEFAULTS.
    mapper: str | None = None
    allocation: str | None = None  # The source to use, or "none" to ignore the scheduler.
    topology: str | PathLike[str] | None = None  # An hwloc XML file or synthetic description.
    gpus_per_node: int | None = None
    min_nodes: int | None = None  # Fewer than `nnodes` will do, down to this.
    pinning: Pinning | None = None  # What another launcher's words for a binding come to.
    fills_hosts: bool = False  # When dealing, a host without a count takes a rank for each core.
