"""The client's side of mapping: options, files and variables in, a `Placement` out.

A plain `pyrun -n 2 prog` passes through here without importing any of the parsers.
"""

import os
from collections.abc import Mapping, Sequence

from pyrun.mappers.allocations import ALLOCATIONS, AllocationSource
from pyrun.mappers.options import AppPlacementOptions, PlacementOptions
from pyrun.mappers.variables import HOSTFILE_VARIABLES, POLICY_VARIABLES
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.placement import MAX_RANKS, AppPlacement, GpuLists, Placement, Policy

__all__ = ["AppPlacementOptions", "PlacementOptions", "read_placement", "with_gpu_lists"]

_NO_OPTIONS = PlacementOptions()


def read_placement(
    options: PlacementOptions,
    apps: Sequence[AppPlacementOptions],
    environ: Mapping[str, str],
    *,
    in_universe: bool = False,
    drawn: bool = False,
) -> Placement:
    """With `in_universe`, the job joins a running universe, whose nodes stand in for the
    scheduler's allocation and the platform's host file."""
    _check_counts(options, apps)
    policy, file = Policy(), None
    if options != _NO_OPTIONS or any(map(environ.get, POLICY_VARIABLES)):
        from pyrun.mappers.policies import read_policy

        policy, file = read_policy(options, environ)
    _check_open_counts(apps, policy)
    placement = Placement(
        [AppPlacement(app.np) for app in apps],
        policy=policy,
        nnodes=options.nnodes,
        mem_bind=_binds_memory(options.mem_bind),
        gpus_per_rank=options.gpus_per_rank or 0,
        drawn=drawn,
        gpus_per_node=options.gpus_per_node or 0,
        min_nodes=None if options.min_nodes == options.nnodes else options.min_nodes,
    )
    if options.nnodes and policy.per_object and policy.map_by == "node" and len(apps) == 1:
        _check_shape(placement, policy.per_object)
    if options.topology is not None:
        from pyrun.mappers.machine import read_topology

        placement = placement.replace(topology=read_topology(os.fspath(options.topology), {}))
    source = None if in_universe else _allocation_source(options.allocation, environ)
    named = any(app.hosts is not None or app.hostfile is not None for app in apps)
    default = None if named or in_universe or file else _default_hostfile(environ)
    if default:
        apps = [apps[0].replace(hostfile=default), *apps[1:]]
    if named or default or source or file is not None:
        from pyrun.mappers.selection import with_hosts

        return with_hosts(placement, apps, file, source, environ, options.fills_hosts)
    if policy.deals and not (policy.per_object or options.fills_hosts or in_universe):
        return placement.replace(apps=[AppPlacement(app.np or 1) for app in apps])
    return placement


def with_gpu_lists(
    placement: Placement, environ: Mapping[str, str], by_app: Sequence[Mapping[str, str]]
) -> Placement:
    """With the GPUs that the caller chose, in its own variables or in those that apps are given."""
    if not placement.wants_gpus:
        return placement
    from pyrun.mappers.gpu_lists import ZE_HIERARCHY, gpu_lists, is_scheduled, ungranted_gpu_lists

    given, *others = map(gpu_lists, by_app)
    if any(other != given for other in others):
        raise UsageError(
            "The programs are given different lists of GPUs, but pyrun is to share out the GPUs.",
            "Give all programs the same list, or leave out the options that count GPUs.",
        )
    if hierarchy := by_app[0].get(ZE_HIERARCHY, environ.get(ZE_HIERARCHY)):
        given[ZE_HIERARCHY] = hierarchy
    elsewhere = ungranted_gpu_lists(environ) | given if is_scheduled(environ) else None
    lists = GpuLists(os.uname().nodename, gpu_lists(environ) | given, elsewhere)
    return placement.replace(gpu_lists=lists)


def _allocation_source(forced: str | None, environ: Mapping[str, str]) -> AllocationSource | None:
    if forced is None:
        return ALLOCATIONS.best_built_in(environ)
    return None if forced == "none" else ALLOCATIONS.select(environ, forced)


def _default_hostfile(environ: Mapping[str, str]) -> str | None:
    name = next(filter(environ.get, HOSTFILE_VARIABLES), None)
    if name is None or environ[name] == "none":
        return None
    if not os.path.exists(environ[name]):
        raise UsageError(
            f"{name} names the host file {environ[name]!r}, which does not exist.",
            "Fix or unset the variable, or name hosts with -H.",
        )
    return environ[name]


def _binds_memory(word: str | None) -> bool:
    if word not in (None, "local", "none"):
        raise UsageError(f"--mem-bind {word!r} is not known.", "Use local or none.")
    return word == "local"


def _check_counts(options: PlacementOptions, apps: Sequence[AppPlacementOptions]) -> None:
    counts: list[tuple[str, object]] = [("-n", app.np) for app in apps]
    counts += ("--nnodes", options.nnodes), ("--gpus-per-rank", options.gpus_per_rank)
    counts += ("--nnodes", options.min_nodes), ("--gpus-per-node", options.gpus_per_node)
    for flag, count in counts:
        if count is not None and (type(count) is not int or count < 1):
            raise UsageError(f"{flag} {count!r} is not a count.", "Use a whole number from 1.")
        if isinstance(count, int) and count > MAX_RANKS:
            raise LimitError(f"{flag} {count:,} is past the limit of {MAX_RANKS:,}.", "Use less.")
    if options.gpus_per_node and options.gpus_per_rank:
        raise UsageError(
            "--gpus-per-node shows a rank all the job's GPUs on its node, and --gpus-per-rank only "
            "its own.",
            "Keep --gpus-per-node for a program that chooses its device by LOCAL_RANK.",
        )
    if (options.min_nodes or 0) > (options.nnodes or 0):
        raise UsageError(
            f"--nnodes asks for at least {options.min_nodes} nodes, and at most {options.nnodes}.",
            "Write the smaller number first.",
        )
    total = sum(app.np or 0 for app in apps)
    if total > MAX_RANKS:
        raise LimitError(
            f"The job would have {total:,} ranks, and the most is {MAX_RANKS:,}.", "Ask for fewer."
        )


def _check_shape(placement: Placement, per_node: int) -> None:
    """Only the last node may be left with fewer ranks than the count for each."""
    count, nodes = placement.apps[0].count, placement.min_nodes or placement.nnodes or 1
    if count and count <= (nodes - 1) * per_node:
        raise UsageError(
            f"{nodes} nodes with {per_node} on each make {nodes * per_node:,} ranks, but -n asks "
            f"for {count:,}.",
            f"Leave out -n; or, for {count:,} in all, leave out one of the other two counts.",
        )


def _check_open_counts(apps: Sequence[AppPlacementOptions], policy: Policy) -> None:
    uncounted = [app for app in apps if app.np is None]
    if len(uncounted) < 2 or policy.per_object or policy.per_device or policy.deals:
        return
    if policy.map_by == "rankfile" or any(a.hosts is None and not a.hostfile for a in uncounted):
        raise UsageError(
            f"{len(uncounted)} programs have no count of ranks, and would each take every slot.",
            "Give each program its own -n.",
        )
