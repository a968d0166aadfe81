"""This machine's topology from /sys, for where pyhwloc cannot be installed."""

import os
from collections.abc import Collection

from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.topology import LEVELS, Gpu, Topology

_Group = frozenset[int]
_NVIDIA, _AMD = 0x10DE, 0x1002
_GPU_CLASSES = (0x0300, 0x0302, 0x0380, 0x1200)  # VGA, 3D, other display, accelerator.


def is_compute_gpu(vendor: int, pci_class: int) -> bool:
    """Whether CUDA or ROCm would count a PCI device. A server's own VGA chip is not one."""
    return vendor in (_NVIDIA, _AMD) and pci_class in _GPU_CLASSES


def is_ours(vendor: int, address: str, root: str = "") -> bool:
    """A container or a Slurm job sees every GPU on the bus, but CUDA counts those it can open."""
    driver = f"{root}/proc/driver/nvidia/gpus"
    if vendor != _NVIDIA or not os.path.isdir(driver):
        return True
    minor = _read(f"{driver}/{address}/information").partition("Device Minor:")[2].split()[:1]
    return bool(minor) and os.access(f"{root}/dev/nvidia{minor[0]}", os.R_OK | os.W_OK)


def identify(gpu: Gpu, vendor: int, address: str | None, root: str = "") -> Gpu:
    """With its vendor and, given its PCI address on this machine, its UUID."""
    uuids = []
    if address and vendor == _AMD:
        serial = _read(f"{root}/sys/bus/pci/devices/{address}/unique_id")
        uuids = [f"GPU-{serial}"] if serial else []
    elif address:
        told = _read(f"{root}/proc/driver/nvidia/gpus/{address}/information")
        uuids = told.partition("GPU UUID:")[2].split()[:1]
    return gpu.replace(amd=vendor == _AMD, aliases=tuple(uuids) or gpu.aliases)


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
    return Topology(gpus=_gpus(root, allowed), gpus_listed=False, **levels)


def _groups_of(cpu: int, folder: str) -> dict[str, _Group]:
    alone = frozenset([cpu])
    groups = {
        "package": _cpus(f"{folder}/topology/core_siblings_list"),
        "core": _cpus(f"{folder}/topology/thread_siblings_list") or alone,
        "hwthread": alone,
    }
    for name in _names(f"{folder}/cache", "index"):
        cache = f"{folder}/cache/{name}"
        level = f"l{_read(f'{cache}/level')}cache"
        if level in LEVELS and _read(f"{cache}/type") != "Instruction":
            groups[level] = _cpus(f"{cache}/shared_cpu_list")
    return {level: group for level, group in groups.items() if cpu in group}


def _gpus(root: str, allowed: Collection[int]) -> tuple[Gpu, ...]:
    folder = f"{root}/sys/bus/pci/devices"
    gpus: list[Gpu] = []
    for name in _names(folder, ""):
        vendor, kind = (int(_read(f"{folder}/{name}/{f}") or "0", 16) for f in ("vendor", "class"))
        if is_compute_gpu(vendor, kind >> 8) and is_ours(vendor, name, root):
            near = _cpus(f"{folder}/{name}/local_cpulist").intersection(allowed)
            gpus.append(identify(Gpu(str(len(gpus)), tuple(sorted(near))), vendor, name, root))
    return tuple(gpus)


def _cpus(path: str) -> _Group:
    return frozenset(expand_numbers(_read(path)))


def _read(path: str) -> str:
    """Containers and virtual machines leave out all kinds of things: those read as empty."""
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def _names(folder: str, prefix: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.startswith(prefix))
    except OSError:
        return []
