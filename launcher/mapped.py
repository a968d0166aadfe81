"""Showing a job's map as the user asked: before a launch, or in place of one."""

from pyrun.launcher import map_view
from pyrun.launcher.invocation import DisplayOptions
from pyrun.launcher.messages import STDERR, STDOUT, write_stream
from pyrun.mappers.mapping import dry_run_nodes, map_job
from pyrun.protocol.client import Mapped
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Placement
from pyrun.protocol.survey import Topologies


def show_dry_run(placement: Placement, display: DisplayOptions) -> None:
    """The map that a launch would use, made without a daemon or a connection."""
    nodes = dry_run_nodes(placement)
    topologies = {node.name: node.topology for node in nodes if node.topology}
    _show(map_job(placement, nodes), topologies, placement, display)


def show_mapped(mapped: Mapped, placement: Placement, display: DisplayOptions) -> None:
    """The map that the head made."""
    kinds = mapped.topologies.kinds if isinstance(mapped.topologies, Topologies) else []
    topologies = {host: topology for topology, hosts in kinds for host in hosts}
    if placement.topology:
        topologies = dict.fromkeys(mapped.map.hosts, placement.topology)
    _show(mapped.map, topologies, placement, display)


def _show(
    jobmap: JobMap, topologies: map_view.Topologies, placement: Placement, display: DisplayOptions
) -> None:
    stream = STDOUT if display.dry_run else STDERR  # A job's stdout is its own.
    if display.json:
        write_stream(stream, map_view.map_as_json(jobmap) + "\n")
        return
    if display.display_allocation:
        map_view.show_allocation(placement, jobmap, stream)
    if display.display_map or display.dry_run:
        map_view.show_map(jobmap, topologies, stream)
    if display.report_bindings:
        map_view.show_bindings(jobmap, topologies, stream)
