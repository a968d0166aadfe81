"""The head's side of mapping: a placement and the nodes' offers in, a map out.

Most jobs name no host and no policy. They are mapped here, in microseconds; the modules that know
the rest are imported when a job needs them.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from pyrun.protocol.errors import MappingError
from pyrun.protocol.hostlist import expand, fold
from pyrun.protocol.jobmap import JobMap, Layout
from pyrun.protocol.placement import (
    MAX_RANKS,
    AppPlacement,
    Host,
    HostList,
    NodeOffer,
    Placement,
    Policy,
)

_PLAIN_POLICIES = (Policy(), Policy(oversubscribe=True))


def universe_hosts(placement: Placement) -> list[Host]:
    """The hosts that need a daemon. Empty if none was named: this machine, or a universe's all."""
    lists = [app.hosts.unfold() for app in placement.apps if app.hosts]
    if placement.granted:
        logins = {host.name: host for hosts in lists for host in hosts if host.user or host.port}
        return [
            host.replace(user=own.user, port=own.port) if (own := logins.get(host.name)) else host
            for host in placement.granted.unfold()
        ]
    if len(lists) < 2:
        return lists[0] if lists else []
    from pyrun.mappers.hosts import merge_hosts

    return merge_hosts(host for hosts in lists for host in hosts)


def host_names(placement: Placement) -> list[str]:
    """Every name by which the job calls a host, once, in order."""
    lists = [placement.granted, *(app.hosts for app in placement.apps)]
    folded = [each.names for each in lists if each] + [app.sequence or "" for app in placement.apps]
    names = [name for text in filter(None, folded) for name in expand(text)]
    names += (entry.host for entry in placement.rank_entries if not entry.host.startswith("+"))
    return list(dict.fromkeys(names))


def needs_topology(placement: Placement) -> bool:
    """Whether the nodes' offers must come with their topologies."""
    policy = placement.policy
    if placement.wants_gpus:  # Even if they are described: each daemon may have a list of its own.
        return True
    if placement.topology:
        return False
    if placement.drawn or placement.pins:
        return True
    if policy in _PLAIN_POLICIES:
        return False
    from pyrun.mappers.rules import resolve

    return resolve(policy).uses_hardware


def map_job(placement: Placement, nodes: Sequence[NodeOffer]) -> JobMap:
    """Map a job onto what the nodes have free, or raise MappingError. It changes nothing."""
    if not nodes:
        raise MappingError("There is no node to run the job on.", "Name hosts that are up.")
    jobmap = _map_plain_job(placement, nodes)
    if jobmap is None:
        from pyrun.mappers.engine import build_map

        return build_map(placement, nodes)
    return jobmap


def _map_plain_job(placement: Placement, nodes: Sequence[NodeOffer]) -> JobMap | None:
    """What `build_map` gives for one unbound app that fits, looking only at the nodes it gets."""
    app, *others = placement.apps
    special = placement.granted or placement.nnodes or placement.wants_gpus or placement.topology
    if others or special or app.hosts or placement.policy not in _PLAIN_POLICIES:
        return None
    size = app.count or sum(node.capacity for node in nodes)
    if not 0 < size <= MAX_RANKS:
        return None
    if len(nodes) == 1 and nodes[0].slots is None:
        return _blocks({nodes[0].name: size})
    counts, left = {}, size
    for node in nodes:
        free = node.capacity - node.used_slots
        if free > 0:
            counts[node.name] = min(free, left)
            left -= free
            if left <= 0:
                return _blocks(counts)
    return None


def _blocks(counts: dict[str, int]) -> JobMap:
    legs: list[int] = []
    for index, count in enumerate(counts.values()):
        if legs and legs[-1] == count:
            legs[-2] += 1
        else:
            legs += index, 1, count
    layouts = {count: number for number, count in enumerate(dict.fromkeys(legs[2::3]))}
    runs = [n for at in range(0, len(legs), 3) for n in (layouts[legs[at + 2]], legs[at + 1])]
    return JobMap(fold(counts), [sum(counts.values())], [(1, legs)], [*map(Layout, layouts)], runs)


def joined_map(layouts: Mapping[str, Layout]) -> JobMap:
    """For nodes that have each placed their own ranks. They are numbered node by node."""
    plain = _blocks({name: layout.count for name, layout in layouts.items()})
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts.values()))}
    alike = groupby(numbers[layout] for layout in layouts.values())
    runs = [each for number, same in alike for each in (number, len(list(same)))]
    return plain.replace(layouts=list(numbers), layout_runs=runs)


def on_hosts(placement: Placement, names: Sequence[str]) -> Placement:
    """The same request on just these of its hosts, in this order."""
    order = {name: index for index, name in enumerate(names)}
    left = without_hosts(placement, {*host_names(placement)} - order.keys())

    def in_order(hosts: HostList | None) -> HostList | None:
        by_number = sorted(hosts.unfold(), key=lambda host: order[host.name]) if hosts else []
        return hosts and HostList.of(by_number, hosts.origin)

    apps = [app.replace(hosts=in_order(app.hosts)) for app in left.apps]
    return left.replace(apps=apps, granted=in_order(left.granted))


def without_hosts(placement: Placement, lost: Collection[str]) -> Placement:
    """The same request on the hosts that are left. Raises MappingError if an app has none."""
    gone = set(lost)

    def remaining(hosts: HostList | None) -> HostList | None:
        if hosts is None:
            return None
        left = [host for host in hosts.unfold() if host.name not in gone]
        if not left:
            raise MappingError(
                f"None of the hosts {hosts.names} is left.", "Name spare hosts to restart on."
            )
        return HostList.of(left, hosts.origin)

    def app_without(app: AppPlacement) -> AppPlacement:
        sequence = app.sequence and fold(n for n in expand(app.sequence) if n not in gone)
        return AppPlacement(app.count, remaining(app.hosts), sequence)

    apps = list(map(app_without, placement.apps))
    return placement.replace(apps=apps, granted=remaining(placement.granted))


def simple_placement(counts: Sequence[int], hosts: Sequence[str] | None = None) -> Placement:
    """Unbound apps of these sizes, which take free slots first and may oversubscribe."""
    named = HostList.of([Host(name) for name in dict.fromkeys(hosts)]) if hosts else None
    apps = [AppPlacement(count, None if i else named) for i, count in enumerate(counts)]
    return Placement(apps, policy=Policy(oversubscribe=True))


def dry_run_nodes(placement: Placement) -> list[NodeOffer]:
    """Offers for a map without daemons: every host is like this machine, or like --topology."""
    import os

    from pyrun.mappers.gpu_lists import with_listed_gpus
    from pyrun.mappers.machine import read_topology
    from pyrun.mappers.quota import cpu_quota

    lists = placement.gpu_lists
    topology = placement.topology or read_topology(environ={})
    topology = with_listed_gpus(topology, lists.here if lists else {})
    names = [host.name for host in universe_hosts(placement)] or [os.uname().nodename]
    cores, threads = len(topology.core), len(topology.hwthread)
    host = lists.host if lists else ""
    quota = 0 if placement.topology else cpu_quota()
    return [
        NodeOffer(name, cores, threads, None, topology, 0, (), (), host, (), quota)
        for name in names
    ]
