"""Topologies through pyhwloc. Importing it takes 80 ms, so only a map that needs one pays."""

import os
import re
from collections.abc import Collection
from itertools import islice
from math import prod
from typing import Any

from pyrun.mappers.gpu_devices import Card, gpus_of
from pyrun.mappers.textfile import read_text
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import excerpt, natural
from pyrun.protocol.topology import Objects, Topology

# Importing pyhwloc points this at its own plug-ins. We need none of them, and the ranks' MPI,
# which has another hwloc, must not inherit it.
_PLUGINS = "HWLOC_PLUGINS_PATH"
_inherited = os.environ.get(_PLUGINS)
try:
    import pyhwloc
    from pyhwloc.hwobject import ObjType
    from pyhwloc.topology import TopologyFlags, TypeFilter
finally:
    os.environ.pop(_PLUGINS, None)
    if _inherited is not None:
        os.environ[_PLUGINS] = _inherited

MAX_THREADS = 8192  # Linux's own limit.
_MOST_TILES = 16

_TYPES = {
    "package": ObjType.PACKAGE,
    "numa": ObjType.NUMANODE,
    "l3cache": ObjType.L3CACHE,
    "l2cache": ObjType.L2CACHE,
    "l1cache": ObjType.L1CACHE,
    "core": ObjType.CORE,
    "hwthread": ObjType.PU,
}


def read_machine(allowed: Collection[int]) -> Topology:
    # hwloc would otherwise hop from CPU to CPU to ask each one, moving the daemon as it goes.
    handle = pyhwloc.Topology.from_this_system().set_flags(TopologyFlags.DONT_CHANGE_BINDING)
    with handle.set_io_types_filter(TypeFilter.KEEP_IMPORTANT) as machine:
        # With HWLOC_XMLFILE or HWLOC_SYNTHETIC it is another machine, and our mask says nothing.
        return _convert(machine, allowed if machine.is_this_system() else None)


def read_source(source: str) -> Topology:
    is_file = os.path.exists(source) or "/" in source or source.lower().endswith(".xml")
    text = read_text(source, "topology file") if is_file else _checked_size(source)
    try:
        load = pyhwloc.Topology.from_xml_buffer if is_file else pyhwloc.Topology.from_synthetic
        # pyhwloc logs a warning of its own if a load fails after a filter was set.
        load(text.lstrip(), load=True).destroy()
        with load(text.lstrip()).set_io_types_filter(TypeFilter.KEEP_IMPORTANT) as machine:
            return _convert(machine, None)
    except (OSError, ValueError, RuntimeError):
        if is_file:
            raise UsageError(
                f"{source!r} is not a topology in hwloc's XML.",
                "Write one with `lstopo FILE.xml` on the node.",
            ) from None
        raise UsageError(
            f"--topology {excerpt(source)} is neither a file nor a synthetic description.",
            "Name an XML file from lstopo, or describe the node like 'package:2 core:8 pu:2'.",
        ) from None


def _checked_size(description: str) -> str:
    """hwloc would go on building whatever it is told to, until the memory is gone."""
    levels = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", description)
    arities = re.findall(r"(?<![A-Za-z0-9])(0[xX][0-9a-fA-F]+|[0-9]+)", levels)
    numbers = (int(n[:18], 16 if n[:2].lower() == "0x" else 10) for n in arities[:128])
    if prod(max(1, number) for number in numbers) > MAX_THREADS:
        raise LimitError(
            f"--topology {excerpt(description)} has more than {MAX_THREADS:,} hardware threads.",
            "Describe one node.",
        )
    indexes = re.findall(r"0*([0-9]+)", " ".join(re.findall(r"indexes=[^ )]*", description)))
    if any(int(index[:18]) >= MAX_THREADS for index in indexes):
        raise LimitError(
            f"--topology {excerpt(description)} has an index past {MAX_THREADS - 1:,}.",
            "Number the objects as Linux does.",
        )
    return description


def _convert(machine: Any, allowed: Collection[int] | None) -> Topology:
    def cpus_of(thing: Any) -> tuple[int, ...]:
        cpus = list(islice(thing.cpuset, MAX_THREADS + 1))  # hwloc's sets may be infinite.
        if len(cpus) > MAX_THREADS:
            raise ValueError("more CPUs than Linux can have")
        return tuple(cpu for cpu in cpus if allowed is None or cpu in allowed)

    levels = {
        level: tuple(filter(None, map(cpus_of, machine.iter_objs_by_type(kind))))
        for level, kind in _TYPES.items()
    }
    levels["numa"] = _with_own_cpus(levels["numa"])
    levels["core"] = levels["core"] or levels["hwthread"]
    if not levels["hwthread"]:
        raise ValueError("a topology without CPUs")
    cards = (_card(each, cpus_of(_attached_to(each))) for each in machine.iter_pci_devices())
    gpus = gpus_of(cards, None if allowed is None else "")
    return Topology(gpus=gpus, gpus_listed=False, **levels)


def _with_own_cpus(numa: Objects) -> Objects:
    """Memory without CPUs (HBM, CXL) is given those of the one or several nodes beside it."""
    own, taken = set(), set[int]()
    for cpus in sorted(numa, key=len):
        if taken.isdisjoint(cpus):
            own.add(cpus)
            taken.update(cpus)
    return tuple(cpus for cpus in dict.fromkeys(numa) if cpus in own)


def _card(device: Any, near: tuple[int, ...]) -> Card:
    pci = device.attr
    address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.dev:02x}.{pci.func:x}"
    counts = (child.info.get("LevelZeroSubdevices", "") for child in device.iter_io_children())
    tiles = min(max((natural(count) or 0 for count in counts), default=0), _MOST_TILES)
    return Card(address, pci.vendor_id, pci.device_id, pci.class_id, near, _uuids(device), tiles)


def _uuids(device: Any) -> tuple[str, ...]:
    """Those that lstopo had from the vendor's library."""
    infos = [child.info for child in device.iter_io_children()]
    found = (info[key] for info in infos for key in ("NVIDIAUUID", "AMDUUID") if key in info)
    return tuple(f"GPU-{uuid.removeprefix('GPU-')}" for uuid in found)


def _attached_to(device: Any) -> Any:
    while device.is_io():
        device = device.parent
    return device
