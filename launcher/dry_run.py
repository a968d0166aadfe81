"""--dry-run: the map that a launch would use, made without a daemon or a connection."""

import sys

from pyrun.launcher.map_view import map_as_json, show_allocation, show_bindings, show_map
from pyrun.mappers.mapping import dry_run_nodes, map_job
from pyrun.protocol.placement import Placement


def dry_run(
    placement: Placement,
    topology_source: str | None,
    as_json: bool,
    *,
    allocation: bool = False,
    bindings: bool = False,
) -> int:
    nodes = dry_run_nodes(placement, topology_source)
    jobmap = map_job(placement, nodes)
    if as_json:
        print(map_as_json(jobmap), flush=True)
        return 0
    topologies = {node.name: node.topology for node in nodes if node.topology}
    if allocation:
        show_allocation(placement, jobmap, sys.stdout)
    show_map(jobmap, topologies, sys.stdout)
    if bindings:
        show_bindings(jobmap, topologies, sys.stdout)
    return 0
