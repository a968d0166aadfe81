"""Showing the map that the head made, as the user asked: before a launch, or in place of one."""

import sys

from pyrun.launcher import map_view
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol.client import Mapped
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Placement
from pyrun.protocol.survey import Topologies


def show_mapped(mapped: Mapped, placement: Placement, display: DisplayOptions) -> None:
    kinds = mapped.topologies.kinds if isinstance(mapped.topologies, Topologies) else []
    topologies = {host: topology for topology, hosts in kinds for host in hosts}
    if placement.topology:
        topologies = dict.fromkeys(mapped.map.hosts, placement.topology)
    show_requested(mapped.map, topologies, placement, display)


def show_requested(
    jobmap: JobMap, topologies: map_view.Topologies, placement: Placement, display: DisplayOptions
) -> None:
    file = sys.stdout if display.dry_run else sys.stderr  # A job's stdout is its own.
    if display.json:
        print(map_view.map_as_json(jobmap), file=file, flush=True)
        return
    if display.display_allocation:
        map_view.show_allocation(placement, jobmap, file)
    if display.display_map or display.dry_run:
        map_view.show_map(jobmap, topologies, file)
    if display.report_bindings:
        map_view.show_bindings(jobmap, topologies, file)
