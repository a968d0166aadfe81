"""Showing a job's map as the user asked: before a launch, or in place of one."""

import os

from pyrun.launcher.display import map_view
from pyrun.launcher.display.messages import STDERR, STDOUT
from pyrun.launcher.invocation import DisplayOptions
from pyrun.mappers.gpus import node_gpus
from pyrun.mappers.mapping import dry_run_nodes, host_names, map_job, universe_hosts
from pyrun.mappers.names import Directory, renamed
from pyrun.orted.system.this_host import is_this_host
from pyrun.protocol.addresses import is_address
from pyrun.protocol.client import Mapped
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.placement import Host, Placement
from pyrun.protocol.survey import Topologies


def show_dry_run(placement: Placement, display: DisplayOptions, pretend: bool) -> None:
    """The map that a launch would use, made without a daemon or a connection."""
    if not pretend:
        placement = _one_name_each(placement)
    nodes = dry_run_nodes(placement)
    topologies = {node.name: node.topology for node in nodes if node.topology}
    _show(map_job(placement, nodes), topologies, placement, display)


def show_mapped(mapped: Mapped, display: DisplayOptions) -> None:
    """The map that the head made."""
    placement = mapped.placement
    kinds = mapped.topologies.kinds if isinstance(mapped.topologies, Topologies) else []
    topologies = {host: topology for topology, hosts in kinds for host in hosts}
    if described := placement.topology:
        topologies = dict.fromkeys(mapped.map.hosts, described)
        for reported, hosts in kinds:
            topologies |= dict.fromkeys(
                hosts, described.replace(gpus=node_gpus(described, reported))
            )
    _show(mapped.map, topologies, placement, display)


def _one_name_each(placement: Placement) -> Placement:
    """In a launch the daemons tell which names are one machine's. Here only the names can."""
    logins = {host.name for host in universe_hosts(placement) if host.user or host.port}
    names = [name for name in host_names(placement) if name not in logins]
    own = {name for name in names if is_this_host(Host(name))}
    here = os.uname().nodename
    # Addresses are sought among the names, and short names among the full ones.
    same = dict.fromkeys(own, here)
    words = [name for name in names if name not in own and not is_address(name)]
    if full := [name for name in words if "." in name]:
        directory = Directory(full)
        same |= {name: directory.find(name, here) or name for name in words}
    if addresses := words and [name for name in names if name not in own and is_address(name)]:
        directory = Directory(same.get(name, name) for name in words)
        same |= {name: directory.name_for(name, here) for name in addresses}
    firsts: dict[str, str] = {}
    first = {name: firsts.setdefault(same.get(name, name), name) for name in names}
    if len(firsts) == len(names):
        return placement
    return renamed(placement, lambda name: first.get(name, name))


def _show(
    jobmap: JobMap, topologies: map_view.Topologies, placement: Placement, display: DisplayOptions
) -> None:
    stream = STDOUT if display.dry_run else STDERR  # A job's stdout is its own.
    if display.json:
        map_view.write_lines(map_view.map_as_json(jobmap, placement.policy.defaults), stream)
        return
    if display.display_allocation:
        map_view.show_allocation(placement, jobmap, stream)
    if display.display_map or display.dry_run:
        map_view.show_map(jobmap, topologies, stream, placement.policy.defaults)
    if display.report_bindings:
        map_view.show_bindings(jobmap, topologies, stream)
