"""What torchrun does for the ranks of its node, beyond variables: error files and NUMA binding."""

import os
from collections.abc import Collection, Mapping, Sequence

from pyrun.protocol.job import portable, raw
from pyrun.protocol.topology import Topology
from pyrun.protocol.tree import Launch

Cpus = tuple[int, ...]


def error_files(launch: Launch, node: str) -> tuple[list[str], list[str]]:
    """Where each local rank may record its exception, and how the paths to remove later start.

    Without a folder of logs on this node they are temporary: the failure report has the traceback.
    """
    torchrun, local_ranks = launch.spec.torchrun, range(launch.map.count_on(node))
    if torchrun and torchrun.log_folder and launch.parent is None:
        folder = torchrun.attempt_folder(launch.map, node, launch.attempt)
        try:
            for local_rank in local_ranks:
                os.makedirs(raw(f"{folder}/{local_rank}"), exist_ok=True)
            return [f"{folder}/{local_rank}/error.json" for local_rank in local_ranks], []
        except OSError:
            pass  # This node does not share the caller's file system.
    import tempfile

    # Each name has a part of its own, so that no other user can tell it from another's.
    start = f"{tempfile.gettempdir()}/torchelastic_{os.urandom(8).hex()}_"
    return [f"{portable(start)}{os.urandom(8).hex()}.json" for _ in local_ranks], [start]


def numa_bindings(
    mode: str, environments: Sequence[Mapping[str, str]], own_gpus: bool, allowed: Collection[int]
) -> list[Cpus]:
    """The CPUs of each local rank, given their variables. With `own_gpus`, each sees its own."""
    from pyrun.mappers.gpu_lists import with_listed_gpus
    from pyrun.mappers.machine import read_topology

    topology, near = read_topology(environ={}), []
    for local_rank, environment in enumerate(environments):
        gpus = with_listed_gpus(topology, environment).gpus
        index = 0 if own_gpus else local_rank
        near.append(gpus[index].cpus if index < len(gpus) else ())
    return bind_near(mode, topology, near, allowed)


def bind_near(
    mode: str, topology: Topology, near: Sequence[Cpus], allowed: Collection[int]
) -> list[Cpus]:
    """`near` has the CPUs nearest to each rank's GPU. Ranks without any are spread evenly."""

    def within(level: str, cpus: Collection[int]) -> list[Cpus]:
        parts = (tuple(cpu for cpu in each if cpu in cpus) for each in topology.objects(level))
        return list(filter(None, parts))

    numa = within("numa", allowed) or [tuple(sorted(allowed))]
    homes = [
        next((each for each in numa if not set(each).isdisjoint(cpus)), ())
        or numa[index * len(numa) // len(near)]
        for index, cpus in enumerate(near)
    ]
    bindings = []
    for index, home in enumerate(homes):
        turn, sharers = homes[:index].count(home), homes.count(home)
        if mode == "socket":
            parts = [each for each in within("package", allowed) if home[0] in each] + [home]
        elif mode == "exclusive":
            parts = _share(within("core", home) or [home], turn, sharers)
        elif mode == "core-complex":
            caches = within("l3cache", home) or within("l2cache", home) or [home]
            parts = [sorted(caches, key=len, reverse=True)[turn % len(caches)]]
        else:
            parts = [home]
        bindings.append(tuple(sorted({cpu for part in parts for cpu in part})))
    return bindings


def _share(cores: list[Cpus], turn: int, sharers: int) -> list[Cpus]:
    """The first ranks get the cores that are left over. With too few cores, ranks share them."""
    each, extra = divmod(len(cores), sharers)
    start = turn * each + min(turn, extra)
    return cores[start : start + each + (turn < extra)] or [cores[turn % len(cores)]]
