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
    nodes = {
        int(entry[4:])
        for cpu in cpus or ()
        for entry in os.listdir(f"/sys/devices/system/cpu/cpu{cpu}")
        if entry.startswith("node")
    }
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
