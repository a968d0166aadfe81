"""Each app's hosts: what -H, host files and rank files select from each other and an allocation."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pyrun.mappers.allocations import AllocationSource
from pyrun.mappers.hostfile import Listed, parse_host_option, read_hostfile
from pyrun.mappers.hosts import brief, merge_hosts
from pyrun.mappers.options import AppPlacementOptions
from pyrun.mappers.variables import DEFAULT_SLOTS_VARIABLES, PER_HOST_VARIABLE
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt, fold, natural
from pyrun.protocol.placement import AppPlacement, Host, HostList, Placement, RankEntry

if TYPE_CHECKING:
    from pyrun.mappers.names import Directory


def _directory_of(hosts: Iterable[str]) -> "Directory":
    from pyrun.mappers.names import Directory

    return Directory(hosts)


class _Allocation:
    def __init__(self, source: AllocationSource, environ: Mapping[str, str]) -> None:
        self.title = source.title
        self.hosts = {host.name: host for host in merge_hosts(source.read(environ))}
        if not self.hosts:
            raise UsageError(
                f"There is no host in {self.title}.", "Ignore the scheduler with --allocation none."
            )
        self._here = environ.get("SLURMD_NODENAME") or os.uname().nodename
        self._directory: Directory | None = None

    def name_for(self, name: str) -> str:
        """The scheduler's name for a host that it granted; else the same."""
        if name in self.hosts:
            return name
        self._directory = self._directory or _directory_of(self.hosts)
        return self._directory.name_for(name, self._here)

    def select(self, listed: Listed, origin: str, oversubscribe: bool) -> Listed:
        listed = _renamed(listed, self.name_for)
        hosts = _select(listed.hosts, origin, self.hosts, self.title)
        if not oversubscribe:
            hosts = [_at_most(host, self.hosts[host.name].slots) for host in hosts]
        return listed.replace(hosts=hosts)


def with_hosts(
    placement: Placement,
    apps: Sequence[AppPlacementOptions],
    file: str | None,
    source: AllocationSource | None,
    environ: Mapping[str, str],
) -> Placement:
    """The placement with its hosts. `file` is the rank file or sequence that its policy names."""
    policy = placement.policy
    allocation = _Allocation(source, environ) if source else None
    lists = [_named(app, allocation, environ, bool(policy.oversubscribe)) for app in apps]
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
    oversubscribe: bool,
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
    if allocation:
        return allocation.select(listed, origin, oversubscribe), f"{origin} in {allocation.title}"
    return listed.replace(hosts=_with_platform_counts(listed.hosts, environ)), origin


def _renamed(listed: Listed, name_for: Callable[[str], str]) -> Listed:
    hosts = merge_hosts(host.replace(name=name_for(host.name)) for host in listed.hosts)
    return Listed(hosts, list(map(name_for, listed.entries)))


def _select(
    wanted: list[Host], origin: str, offered: Mapping[str, Host], offered_by: str
) -> list[Host]:
    """The wanted hosts in their own order. One that is named once, bare, gets the offered count."""
    missing = [host.name for host in wanted if host.name not in offered]
    if missing:
        raise UsageError(
            f"{origin} names {brief(missing)}, but {offered_by} has only {brief(offered)}.",
            "Choose among these.",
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
    return Host(host.name, slots, user, port, max_slots, mentions)


def _at_most(host: Host, slots: int | None) -> Host:
    return host if slots is None or (host.slots or 0) <= slots else host.replace(slots=slots)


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
