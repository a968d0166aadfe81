"""Finding what an import has set up that does not survive a fork."""

from __future__ import annotations

import ctypes
import os
import sys

from . import libraries
from .messages import PreloadError

_RANK_VARIABLES = (
    *("PYRUN_RANK", "PYRUN_LOCAL_RANK", "PYRUN_APPNUM", "RANK", "LOCAL_RANK", "PMI_RANK"),
    *("PMIX_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
)
_PLACING_THREADS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def mpi_refusal(module: str) -> PreloadError:
    return PreloadError(
        f"Cannot preload {module}: importing it initializes MPI, which each rank must do itself.",
        "Leave it out of --preload, and name the modules that it imports instead. "
        "mpi4py can be preloaded, but not mpi4py.MPI.",
    )


def mpi4py_will_initialize() -> bool:
    """Asked before mpi4py.MPI is imported: outside a rank, MPI_Init may hang or leave files."""
    if (setting := os.environ.get("MPI4PY_RC_INITIALIZE")) is not None:
        return setting.lower() not in ("0", "n", "no", "off", "false")
    return getattr(getattr(sys.modules["mpi4py"], "rc", None), "initialize", True) not in (0, "no")


def check(module: str) -> None:
    """Refuse if this module, which has just been imported, has started MPI or a GPU's driver."""
    paths, value = libraries.loaded(), ctypes.c_int()
    for initialized in libraries.functions(paths, "libmpi", "MPI_Initialized"):
        if initialized(ctypes.byref(value)) == 0 and value.value:
            raise mpi_refusal(module)
    # Before cuInit this fails, and does not start the driver.
    counts = libraries.functions(paths, "libcuda.so", "cuDeviceGetCount")
    cuda = any(count(ctypes.byref(value)) == 0 for count in counts)
    if cuda or _has_open("/dev/kfd"):
        raise PreloadError(
            f"Cannot preload {module}: importing it initializes {'CUDA' if cuda else 'ROCm'}, "
            "which a forked process cannot use.",
            "Leave it out of --preload, or move its first use of the GPU into a function. "
            "Even torch.cuda.is_available() is such a use.",
        )


def threads_are_placed(paths: list[str], masks: list[object]) -> bool:
    """Whether OpenMP has chosen CPUs for its threads, which then cannot suit several masks."""
    names = [name for name in _PLACING_THREADS if os.environ.get(name, "false").lower() != "false"]
    placed = bool(names) and any("libgomp" in os.path.basename(path) for path in paths)
    if placed and len(masks) > 1:
        raise PreloadError(
            f"With {names[0]} set, OpenMP chooses its CPUs as it is imported, so --preload would "
            "put the threads of all ranks on the same ones.",
            f"Unset {names[0]} (threads still keep to their rank's CPUs), or do without --preload.",
        )
    return placed


def warnings(readers: dict[str, str]) -> list[str]:
    """`readers` has the module that read each variable."""
    found = [
        f"{readers[name]} read {name} as it was preloaded, when there were no ranks yet. "
        "Read it in a function, or leave the module out of --preload."
        for name in _RANK_VARIABLES
        if name in readers
    ]
    if threading := sys.modules.get("threading"):
        found += [
            f"A preloaded module started the thread {thread.name}, which ranks will not have."
            for thread in threading.enumerate()
            if thread is not threading.main_thread()
        ]
    return found


def _has_open(device: str) -> bool:
    if not os.path.exists(device):
        return False
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return device in map(os.path.realpath, links)
