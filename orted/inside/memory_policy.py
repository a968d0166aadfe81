"""Binding this process's memory, and so that of its next child, to the NUMA nodes of some CPUs."""

from __future__ import annotations

import ctypes
import errno
import os

_MPOL_DEFAULT = 0
_MPOL_BIND = 2
# The C library has no wrapper for set_mempolicy, and libnuma may be missing.
_SYSCALLS = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "s390x": 270}
_WORD = 8 * ctypes.sizeof(ctypes.c_ulong)


def bind_memory(cpus: tuple[int, ...] | None) -> None:
    """None lifts the binding."""
    nodes = memory_nodes(cpus) if cpus else set()
    mask = (ctypes.c_ulong * (max(nodes, default=0) // _WORD + 1))()
    for node in nodes:
        mask[node // _WORD] |= 1 << node % _WORD
    number = _SYSCALLS.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "set_mempolicy")
    mode = _MPOL_BIND if nodes else _MPOL_DEFAULT
    bits = ctypes.c_ulong(len(mask) * _WORD + 1)
    failed = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), mode, mask, bits)
    if failed and nodes:  # A kernel without NUMA has no nodes, and nothing to bind.
        raise OSError(ctypes.get_errno(), "set_mempolicy")


def memory_nodes(cpus: tuple[int, ...], root: str = "") -> set[int]:
    """Those of the CPUs. Where one has no memory, or none that our cpuset allows, the nearest."""
    system = f"{root}/sys/devices/system"
    homes = set[int]().union(*(_nodes_in(f"{system}/cpu/cpu{cpu}") for cpu in cpus))
    allowed = _allowed_nodes(root) or homes
    nodes = homes & allowed
    for home in homes - allowed:
        with open(f"{system}/node/node{home}/distance") as file:
            row = zip(sorted(_nodes_in(f"{system}/node")), file.read().split(), strict=False)
        distances = {node: int(distance) for node, distance in row if node in allowed}
        nodes.update(node for node in distances if distances[node] == min(distances.values()))
    return nodes


def _nodes_in(folder: str) -> set[int]:
    return {int(name[4:]) for name in os.listdir(folder) if name.startswith("node")}


def _allowed_nodes(root: str) -> set[int]:
    """Empty if the kernel does not say."""
    with open(f"{root}/proc/self/status", "rb") as file:
        words = file.read().partition(b"\nMems_allowed:")[2].split()
    mask = int(words[0].replace(b",", b""), 16) if words else 0
    return {node for node in range(mask.bit_length()) if mask >> node & 1}
