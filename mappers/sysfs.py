"""This machine's topology from /sys, for where pyhwloc cannot be installed."""

import os
from collections.abc import Collection, Iterator

from pyrun.mappers.gpu_devices import Card, gpus_of
from pyrun.mappers.textfile import kernel_text
from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.topology import LEVELS, Topology

_Group = frozenset[int]


def read_machine(allowed: Collection[int], root: str = "") -> Topology:
    groups: dict[str, set[_Group]] = {level: set() for level in LEVELS}
    for cpu in allowed:
        for level, group in _groups_of(cpu, f"{root}/sys/devices/system/cpu/cpu{cpu}").items():
            groups[level].add(group)
    nodes = f"{root}/sys/devices/system/node"
    numa = (_cpus(f"{nodes}/{name}/cpulist") for name in _names(nodes, "node"))
    groups["numa"] = {group for group in numa if group & {*allowed}} or {frozenset(allowed)}
    groups = {level: {g.intersection(allowed) for g in each} for level, each in groups.items()}

    # hwloc's logical order: from the top of the tree down, siblings go by their first CPU.
    paths: dict[int, list[int]] = {cpu: [] for cpu in allowed}
    for group in sorted(set().union(*groups.values()), key=len, reverse=True):
        first = min(group)
        for cpu in group:
            paths[cpu].append(first)
    levels = {
        level: tuple(tuple(sorted(group)) for group in sorted(each, key=lambda g: paths[min(g)]))
        for level, each in groups.items()
    }
    return Topology(gpus=gpus_of(_cards(root, allowed), root), gpus_listed=False, **levels)


def _groups_of(cpu: int, folder: str) -> dict[str, _Group]:
    alone = frozenset([cpu])
    groups = {
        "package": _cpus(f"{folder}/topology/core_siblings_list"),
        "core": _cpus(f"{folder}/topology/thread_siblings_list") or alone,
        "hwthread": alone,
    }
    for name in _names(f"{folder}/cache", "index"):
        cache = f"{folder}/cache/{name}"
        level = f"l{kernel_text(f'{cache}/level')}cache"
        if level in LEVELS and kernel_text(f"{cache}/type") != "Instruction":
            groups[level] = _cpus(f"{cache}/shared_cpu_list")
    return {level: group for level, group in groups.items() if cpu in group}


def _cards(root: str, allowed: Collection[int]) -> Iterator[Card]:
    for address in _names(f"{root}/sys/bus/pci/devices", ""):
        folder = f"{root}/sys/bus/pci/devices/{address}"
        ids = (
            int(kernel_text(f"{folder}/{name}") or "0", 16)
            for name in ("vendor", "device", "class")
        )
        vendor, device, kind = ids
        near = _cpus(f"{folder}/local_cpulist").intersection(allowed)
        yield Card(address, vendor, device, kind >> 8, tuple(sorted(near)))


def _cpus(path: str) -> _Group:
    return frozenset(expand_numbers(kernel_text(path)))


def _names(folder: str, prefix: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.startswith(prefix))
    except OSError:
        return []
