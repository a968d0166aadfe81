"""Each app's hosts: what -H, host files and rank files select from each other and an allocation."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from pyrun.mappers.allocations import AllocationSource
from pyrun.mappers.hostfile import Listed, parse_host_option, read_hostfile
from pyrun.mappers.hosts import brief, merge_hosts
from pyrun.mappers.options import AppPlacementOptions
from pyrun.mappers.variables import DEFAULT_SLOTS_VARIABLES, PER_HOST_VARIABLE
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import MAX_HOSTS, excerpt, fold, natural
from pyrun.protocol.placement import (
    AppPlacement,
    Host,
    HostList,
    Pinning,
    Placement,
    Policy,
    RankEntry,
)

if TYPE_CHECKING:
    from pyrun.mappers.names import Directory


def _directory_of(hosts: Iterable[str]) -> "Directory":
    from pyrun.mappers.names import Directory

    return Directory(hosts)


class _Allocation:
    def __init__(
        self, source: AllocationSource, environ: Mapping[str, str], policy: Policy
    ) -> None:
        self.title = source.title
        self.hosts = {host.name: host for host in merge_hosts(source.read(environ))}
        if not self.hosts:
            raise UsageError(
                f"There is no host in {self.title}.", "Ignore the scheduler with --allocation none."
            )
        self._policy = policy
        self._here = environ.get("SLURMD_NODENAME") or os.uname().nodename
        self._directory: Directory | None = None
        self.tasks = {name: host.slots for name, host in self.hosts.items() if host.slots}
        per_node = policy.per_object or policy.per_device
        if policy.deals or (per_node and policy.defaults != "openmpi"):
            # The usual request for torchrun is one task a node, with all the CPUs for its ranks.
            cpus = {} if policy.oversubscribe else source.cpus(environ, self.tasks)
            for name, tasks in self.tasks.items():
                limits = {"slots": None, "mentions": tasks, "max_slots": cpus.get(name)}
                self.hosts[name] = self.hosts[name].replace(**limits)

    def name_for(self, name: str) -> str:
        """The scheduler's name for a host that it granted; else the same."""
        if name in self.hosts:
            return name
        self._directory = self._directory or _directory_of(self.hosts)
        return self._directory.name_for(name, self._here)

    def select(self, listed: Listed, origin: str) -> Listed:
        listed = _renamed(listed, self.name_for)
        # An address that has no name is taken on trust: it may be on the nodes' other network.
        like = next(iter(self.hosts.values()))
        for host in listed.hosts:
            if self._directory and self._directory.is_nameless(host.name):
                self.hosts[host.name] = like.replace(name=host.name)
        remedy = "Choose among these. If yours are other names of them, add --allocation none."
        hosts = _select(listed.hosts, origin, self.hosts, self.title, remedy)
        if not self._policy.oversubscribe:
            hosts = [_at_most(host, self.hosts[host.name]) for host in hosts]
        return listed.replace(hosts=hosts)


def with_hosts(
    placement: Placement,
    apps: Sequence[AppPlacementOptions],
    file: str | None,
    source: AllocationSource | None,
    environ: Mapping[str, str],
    fills_hosts: bool = False,
) -> Placement:
    """The placement with its hosts. `file` is the rank file or sequence that its policy names."""
    policy = placement.policy
    allocation = _Allocation(source, environ, policy) if source else None
    if allocation and (pinning := _task_pinning(policy, allocation.tasks, environ)):
        placement = placement.replace(policy=policy.replace(pinning=pinning, bind_to=None))
    if policy.deals and all(app.hosts is None and app.hostfile is None for app in apps[1:]):
        apps = [apps[0].replace(np=app.np) for app in apps]  # Hydra's hosts are the whole job's.
    lists = [_named(app, allocation, environ, policy, fills_hosts) for app in apps]
    entries: list[RankEntry] = []
    sequence: list[str] | None = None
    if file is not None:
        if policy.map_by == "rankfile":
            entries = _rank_entries(file, apps, allocation)
            names = [entry.host for entry in entries]
        else:
            names = sequence = read_hostfile(file, "sequence file").entries
            if allocation:
                names = sequence = list(map(allocation.name_for, names))
        if not allocation and not any(lists):
            lists[0] = _supplied_by(names, file)
    sequences = _sequences(apps, lists, sequence) if policy.map_by == "seq" else [None] * len(apps)
    if policy.deals:
        sequences = [named and _round(named[0]) for named in lists]
    placed = [
        AppPlacement(app.np, HostList.of(named[0].hosts, named[1]) if named else None, order)
        for app, named, order in zip(apps, lists, sequences, strict=True)
    ]
    granted = _granted(allocation, lists) if allocation else None
    return placement.replace(apps=placed, granted=granted, rank_entries=entries)


# A list of hosts, and where it came from.
_Named = tuple[Listed, str] | None


def _named(
    app: AppPlacementOptions,
    allocation: _Allocation | None,
    environ: Mapping[str, str],
    policy: Policy,
    fills_hosts: bool,
) -> _Named:
    listed, origin = None, "-H"
    if app.hosts is not None:
        listed = parse_host_option(app.hosts)
    if app.hostfile is not None:
        path = os.fspath(app.hostfile)
        in_file = read_hostfile(path)
        if listed:
            offered = {host.name: host for host in in_file.hosts}
            if not offered.keys() >= set(listed.entries):
                name_for = partial(_directory_of(offered).name_for, here=os.uname().nodename)
                listed = _renamed(listed, name_for)
            listed = listed.replace(hosts=_select(listed.hosts, "-H", offered, path))
        else:
            listed, origin = in_file, path
    if listed is None:
        return None
    if not allocation:
        listed = listed.replace(hosts=_with_platform_counts(listed.hosts, environ))
    own = listed
    if allocation:
        listed, origin = allocation.select(listed, origin), f"{origin} in {allocation.title}"
        own = _renamed(own, allocation.name_for)
    if policy.deals:
        pairs = zip(listed.hosts, own.hosts, strict=True)
        listed = listed.replace(hosts=[_dealt(host, named, fills_hosts) for host, named in pairs])
    return listed, origin


def _dealt(host: Host, named: Host, fills_hosts: bool) -> Host:
    """When ranks are dealt, a count is the host's share of each round, and no limit."""
    turn = named.mentions or 1 if named.slots is None else named.slots
    if fills_hosts and named.slots is None and turn == 1:
        return host if host.max_slots or (host.mentions or 1) > 1 else host.replace(mentions=None)
    return host.replace(slots=None, mentions=turn) if turn else host


def _round(listed: Listed) -> str | None:
    """The host of each rank of a round, if some host has several turns in it."""
    if sum(1 for _ in groupby(listed.entries)) == len(listed.hosts):
        return None
    if sum(listed.counts) > MAX_HOSTS:
        raise LimitError(
            f"The counts of hosts that are named repeatedly add up to more than {MAX_HOSTS:,}.",
            "Name each host once.",
        )
    pairs = zip(listed.entries, listed.counts, strict=True)
    return fold(name for name, count in pairs for _ in range(count))


def _task_pinning(
    policy: Policy, tasks: Mapping[str, int], environ: Mapping[str, str]
) -> Pinning | None:
    """Under srun's -c, a rank that is to be bound to cores gets its share of a task's CPUs."""
    cpus = natural(environ.get("SLURM_CPUS_PER_TASK", "")) or 1
    plain = policy.map_by in (None, "slot", "node") and not policy.cpus_per_rank
    if policy.bind_to not in ("core", "hwthread") or not plain or policy.defaults == "openmpi":
        return None
    if policy.per_object:
        cpus = min(cpus, cpus * min(tasks.values(), default=1) // policy.per_object)
    if cpus < 2 or policy.per_device or policy.oversubscribe or policy.rank_level:
        return None
    source = f"--bind-to {policy.bind_to} with SLURM_CPUS_PER_TASK"
    cores = policy.bind_to == "core"
    return Pinning("domains", source, "hwthread", cpus, order="compact", cores_if_enough=cores)


def _renamed(listed: Listed, name_for: Callable[[str], str]) -> Listed:
    hosts = merge_hosts(host.replace(name=name_for(host.name)) for host in listed.hosts)
    return Listed(hosts, list(map(name_for, listed.entries)), listed.counts)


def _select(
    wanted: list[Host],
    origin: str,
    offered: Mapping[str, Host],
    offered_by: str,
    remedy: str = "Choose among these.",
) -> list[Host]:
    """The wanted hosts in their own order. One that is named once, bare, gets the offered count."""
    missing = [host.name for host in wanted if host.name not in offered]
    if missing:
        raise UsageError(
            f"{origin} names {brief(missing)}, but {offered_by} has only {brief(offered)}.",
            remedy,
        )
    return [_selected(host, offered[host.name]) for host in wanted]


def _selected(host: Host, offered: Host) -> Host:
    slots, mentions = host.slots, host.mentions
    if slots is None and (mentions or 1) == 1:
        slots, mentions = offered.slots, offered.mentions
    elif slots is None and offered.slots is not None:
        slots, mentions = mentions, None
    max_slots = offered.max_slots if host.max_slots is None else host.max_slots
    user, port = host.user or offered.user, host.port or offered.port
    return Host(host.name, slots, user, port, max_slots, mentions, host.binding or offered.binding)


def _at_most(host: Host, granted: Host) -> Host:
    most = granted.max_slots if granted.slots is None else granted.slots
    return host if most is None or (host.slots or 0) <= most else host.replace(slots=most)


def _with_platform_counts(hosts: list[Host], environ: Mapping[str, str]) -> list[Host]:
    """Give hosts without a count the one that the platform set for them."""
    name = next(filter(environ.get, DEFAULT_SLOTS_VARIABLES), None)
    if name and environ[name].lower() != "cores":
        slots = _variable_count(environ, name)
        hosts = [
            host.replace(slots=slots) if host.slots is None and host.mentions is None else host
            for host in hosts
        ]
    if environ.get(PER_HOST_VARIABLE, "").lower() not in ("", "all", "allcores"):
        # Intel MPI goes round again when all have had this many, so it is no limit.
        share = _variable_count(environ, PER_HOST_VARIABLE)
        hosts = [host.replace(mentions=share) if host.slots is None else host for host in hosts]
    return hosts


def _variable_count(environ: Mapping[str, str], name: str) -> int:
    count = natural(environ[name].strip())
    if not count:
        raise UsageError(
            f"{name}={excerpt(environ[name])} is not a count of slots.",
            "Set it to a whole number from 1, or unset it.",
        )
    return count


def _rank_entries(
    path: str, apps: Sequence[AppPlacementOptions], allocation: _Allocation | None
) -> list[RankEntry]:
    from pyrun.mappers.rankfile import read_rankfile

    stated = sum(app.np or 0 for app in apps)
    entries = read_rankfile(path, stated if all(app.np for app in apps) else None)
    least = sum(app.np or 1 for app in apps)
    if len(entries) < least:
        raise UsageError(
            f"{path} has no line for rank {len(entries)}.",
            f"Give each rank from 0 to {least - 1} a line.",
        )
    if allocation:
        return [entry.replace(host=allocation.name_for(entry.host)) for entry in entries]
    return entries


def _supplied_by(names: list[str], path: str) -> _Named:
    """The hosts of a rank file or a sequence, for a job that has no others."""
    counts = Counter(name for name in names if not name.startswith("+"))
    relative = len(names) - counts.total()
    hosts = [Host(name, mentions=count + relative) for name, count in counts.items()]
    return (Listed(hosts, names), path) if hosts else None


def _sequences(
    apps: Sequence[AppPlacementOptions], lists: list[_Named], from_file: list[str] | None
) -> list[str | None]:
    """An app that names no hosts goes on in the list where the app before it stopped."""
    sequences = []
    left = from_file
    for app, named in zip(apps, lists, strict=True):
        if named and from_file is None:
            left = named[0].entries
        sequences.append(None if left is None else fold(left))
        left = left and left[app.np or len(left) :]
    return sequences


def _granted(allocation: _Allocation, lists: list[_Named]) -> HostList | None:
    """The part of the allocation that the job can reach. Its counts hold for all apps together."""
    if not all(lists):
        return HostList.of(list(allocation.hosts.values()), allocation.title)
    if len(lists) == 1:
        return None
    names = dict.fromkeys(host.name for named in lists if named for host in named[0].hosts)
    return HostList.of([allocation.hosts[name] for name in names], allocation.title)
