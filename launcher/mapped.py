"""Showing the map that the head made, as the user asked: before a launch, or in place of one."""

import sys

from pyrun.launcher import map_view
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol.client import Mapped
from pyrun.protocol.placement import Placement
from pyrun.protocol.survey import Topologies


def show_mapped(mapped: Mapped, placement: Placement, display: DisplayOptions) -> None:
    kinds = mapped.topologies.kinds if isinstance(mapped.topologies, Topologies) else []
    topologies = {host: topology for topology, hosts in kinds for host in hosts}
    if placement.topology:
        topologies = dict.fromkeys(mapped.map.hosts, placement.topology)
    file = sys.stdout if display.dry_run else sys.stderr  # A job's stdout is its own.
    if display.json:
        print(map_view.map_as_json(mapped.map), file=file, flush=True)
        return
    if display.display_allocation:
        map_view.show_allocation(placement, mapped.map, file)
    if display.display_map or display.dry_run:
        map_view.show_map(mapped.map, topologies, file)
    if display.report_bindings:
        map_view.show_bindings(mapped.map, topologies, file)
