"""--dry-run: the map that a launch would use, made without a daemon or a connection."""

from pyrun.launcher.invocation import DisplayOptions
from pyrun.launcher.mapped import show_requested
from pyrun.mappers.mapping import dry_run_nodes, map_job
from pyrun.protocol.placement import Placement


def dry_run(placement: Placement, display: DisplayOptions) -> int:
    nodes = dry_run_nodes(placement)
    topologies = {node.name: node.topology for node in nodes if node.topology}
    show_requested(map_job(placement, nodes), topologies, placement, display)
    return 0
