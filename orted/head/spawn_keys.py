"""Where a spawned job goes, by the info keys of MPI_Comm_spawn. Host files are read in threads."""

import os
from collections.abc import Mapping
from itertools import cycle, islice

from pyrun.mappers.hostfile import parse_host_option, read_hostfile
from pyrun.mappers.hosts import brief, merge_hosts
from pyrun.mappers.options import PlacementOptions
from pyrun.mappers.policies import read_policy
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import MAX_HOSTS, excerpt, fold
from pyrun.protocol.placement import AppPlacement, Host, HostList, Placement, Policy
from pyrun.protocol.services import Spawn

_NAME_HOSTS = "Choose hosts with the key host or hostfile."
_SHIP = "Give pyrun the files with --ship."
# The keys that are not obeyed, and what to do instead.
IGNORED = {
    "arch": _NAME_HOSTS,
    "file": "Give each setting as a key of its own.",
    "soft": "All the ranks start, on full nodes if need be: ask for as many as you want.",
    "mapper": "Use the key map_by.",
    "display_map": "Each rank finds its host in PYRUN_NODE.",
    "ompi_prefix": "Set PATH and LD_LIBRARY_PATH for pyrun, whose ranks inherit them.",
    "ompi_preload_binary": _SHIP,
    "ompi_preload_files": _SHIP,
    "ompi_stdin_target": "A spawned job has no stdin: send its input by MPI.",
}
_POLICY_KEYS = ("map_by", "rank_by", "bind_to", "ppr", "npernode", "pernode")
_DEFAULT = Policy(oversubscribe=True)


async def read_keys(request: Spawn, folder: str) -> tuple[Placement, list[Host]]:
    """The placement, and the hosts that are to be added. Files are named from `folder`."""
    lists: list[list[Host]] = []
    to_add: list[Host] = []
    for keys in request.keys:
        added = _listed(keys, "add-host") + await _in_file(keys, "add-hostfile", folder)
        offered = merge_hosts(await _in_file(keys, "hostfile", folder) + added)
        named = _listed(keys, "host")
        lists.append(_chosen(named, offered, strictly="hostfile" in keys) or offered)
        to_add += added
    policy = _policy({key: value for keys in request.keys for key, value in keys.items()})
    apps = [
        AppPlacement(count, HostList.of(hosts, "the spawn's info") if hosts else None)
        for count, hosts in zip(request.counts, lists, strict=True)
    ]
    if request.as_hydra and policy == _DEFAULT and all(lists) and max(request.counts) <= MAX_HOSTS:
        policy = policy.replace(map_by="seq")
        apps = list(map(_dealt, apps, lists))
    return Placement(apps, policy=policy), merge_hosts(to_add)


def _listed(keys: Mapping[str, str], key: str) -> list[Host]:
    if not keys.get(key, "").strip():
        return []
    try:
        return parse_host_option(keys[key]).hosts
    except UsageError as error:
        raise UsageError(
            error.message.replace("-H", f"The info key {key}", 1),
            "Write hosts like node1,node2:4.",
        ) from None


async def _in_file(keys: Mapping[str, str], key: str, folder: str) -> list[Host]:
    if not keys.get(key):
        return []
    try:
        return (await in_thread(read_hostfile, os.path.join(folder, keys[key]))).hosts
    except UsageError as error:
        where = f"The info key {key} is read on {os.uname().nodename}."
        raise UsageError(f"{error.message} {where}", error.remedy) from None


def _chosen(named: list[Host], offered: list[Host], strictly: bool) -> list[Host]:
    """As -H does from a host file: a bare name gets the count that is offered."""
    known = {host.name: host for host in offered}
    if strictly and (missing := [host.name for host in named if host.name not in known]):
        raise UsageError(
            f"The info key host names {brief(missing)}, but hostfile has only {brief(known)}.",
            "Choose among these.",
        )
    return [known.get(host.name, host) if host.mentions == 1 else host for host in named]


def _dealt(app: AppPlacement, hosts: list[Host]) -> AppPlacement:
    """Hydra gives each host its count, or one rank, and then goes round again."""
    counts = ((host.mentions or 1) if host.slots is None else host.slots for host in hosts)
    turn = (host.name for host, count in zip(hosts, counts, strict=True) for _ in range(count))
    if not (names := list(islice(cycle(turn), app.count))):
        raise UsageError("The hosts in the spawn's info have no slots.", "Give one of them some.")
    return app.replace(sequence=fold(names))


def _policy(keys: Mapping[str, str]) -> Policy:
    if not (given := {key: keys[key] for key in _POLICY_KEYS if keys.get(key)}):
        return _DEFAULT
    once = given.get("pernode", "").lower() in ("1", "true", "yes")
    options = PlacementOptions(
        map_by=given.get("map_by") or (f"ppr:{given['ppr']}" if "ppr" in given else None),
        rank_by=given.get("rank_by"),
        bind_to=given.get("bind_to"),
        per_node=given.get("npernode") or (1 if once else None),
    )
    shown = ", ".join(f"{key} {excerpt(value)}" for key, value in given.items())
    try:
        policy, file = read_policy(options, {})
    except UsageError as error:
        raise UsageError(f"Its info has {shown}: {error.message}", error.remedy) from None
    if file:
        raise UsageError(f"Its info has {shown}, but a spawn is not mapped by a file.", _NAME_HOSTS)
    return policy.replace(oversubscribe=policy.oversubscribe is not False)
