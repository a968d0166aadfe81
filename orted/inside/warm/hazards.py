"""Finding what an import has set up that forked ranks cannot share."""

from __future__ import annotations

import _thread
import ctypes
import os
import stat
import sys

from . import libraries
from .sources import STANDARD, origin_of

STARTS_MPI = "initializes MPI"
KEEPS_TEMPORARY = "keeps a temporary file or folder"
_PLACING_THREADS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_getenv = libraries.libc["getenv"]  # Not os.environ, where we would count as a reader.
_getenv.restype = ctypes.c_char_p


def mpi4py_will_initialize() -> bool:
    """Asked before mpi4py.MPI is imported: outside a rank, MPI_Init may hang or leave files."""
    if (setting := os.environ.get("MPI4PY_RC_INITIALIZE")) is not None:
        return setting.lower() not in ("0", "n", "no", "off", "false")
    return getattr(getattr(sys.modules["mpi4py"], "rc", None), "initialize", True) not in (0, "no")


def started(paths: list[str]) -> str:
    """In words, that MPI or a GPU's driver has been started; or nothing."""
    value = ctypes.c_int()
    for initialized in libraries.functions(paths, "libmpi", "MPI_Initialized"):
        if initialized(ctypes.byref(value)) == 0 and value.value:
            return STARTS_MPI
    # Before cuInit this fails, and does not start the driver.
    counts = libraries.functions(paths, "libcuda.so", "cuDeviceGetCount")
    if any(count(ctypes.byref(value)) == 0 for count in counts):
        return "initializes CUDA"
    return "initializes ROCm" if _has_open("/dev/kfd") else ""


def placing_threads(paths: list[str]) -> str:
    """The variable by which OpenMP has chosen CPUs for its threads as it loaded; or nothing."""
    if not any("libgomp" in os.path.basename(path) for path in paths):
        return ""
    values = ((name, _getenv(name.encode()) or b"false") for name in _PLACING_THREADS)
    return next((name for name, value in values if value.lower() != b"false"), "")


def place() -> tuple[str, int]:
    """The directory and the umask."""
    os.umask(umask := os.umask(0o077))
    return os.readlink("/proc/self/cwd"), umask


def descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))  # With that of the listing itself.
    return {number for number in listed if libraries.libc.fcntl(number, 1) >= 0}  # F_GETFD


def unshareable(descriptor: int) -> str:
    """In words, what ranks would get in each other's way with; or nothing."""
    status = os.fstat(descriptor)
    if any(os.path.samestat(status, os.fstat(stream)) for stream in descriptors() & {0, 1, 2}):
        return ""
    if stat.S_ISREG(status.st_mode):
        if not status.st_nlink:
            return KEEPS_TEMPORARY
        writable = libraries.libc.fcntl(descriptor, 3) & (os.O_WRONLY | os.O_RDWR)  # F_GETFL
        return "keeps a file open for writing" if writable else ""
    if stat.S_ISCHR(status.st_mode) or stat.S_ISDIR(status.st_mode):
        return ""
    return "keeps a socket, a pipe or the like open"


def is_instrumented() -> bool:
    """Whether code that we could not watch has run in this interpreter, and may want each rank."""
    hooks = filter(None, map(sys.modules.get, ("sitecustomize", "usercustomize")))
    if any(origin_of(getattr(each, "__file__", None)) != STANDARD for each in hooks):
        return True
    traced = sys.gettrace() or sys.getprofile() or "coverage" in sys.modules
    return bool(traced or _thread._count() or os.environ.get("LD_PRELOAD"))


def _has_open(device: str) -> bool:
    if not os.path.exists(device):
        return False
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return device in map(os.path.realpath, links)
