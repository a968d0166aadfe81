"""What a process hands down to those it starts, and no other process could take on later.

Only a caller in the same surroundings may use what another has left running. A run that takes the
short way loads this, so it imports next to nothing.
"""

import os
import sys
from _blake2 import blake2b  # hashlib's own, without the OpenSSL that hashlib loads.

from pyrun.protocol import version

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts")
_FILES = ("cgroup", "attr/current", "oom_score_adj", "personality")
_STATUS = (b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp", b"THP_enabled")
_STATUS_AND_MASKS = (*_STATUS, b"Cpus_allowed_list", b"Mems_allowed_list")
_HARD_LIMIT = slice(47, 67)  # A column of /proc/PID/limits.
# Those that daemons read for themselves. Ranks get their own caller's variables in any case.
_VARIABLES = (
    *(b"SLURM", b"SRUN_", b"PBS_JOBID=", b"LSB_JOBID=", b"PE_HOSTFILE=", b"FLUX_JOB_ID="),
    *(b"FLUX_URI=", b"CUDA_VISIBLE_DEVICES=", b"ROCR_VISIBLE_DEVICES=", b"HIP_VISIBLE_DEVICES="),
    *(b"ZE_AFFINITY_MASK=", b"ZE_FLAT_DEVICE_HIERARCHY=", b"CUDA_DEVICE_ORDER=", b"HWLOC_"),
    *(b"HOME=", b"XDG_CONFIG_HOME=", b"TMPDIR="),
)


def fingerprint() -> str:
    """A short name for our surroundings and this installation of pyrun."""
    root, installed = os.stat("/"), os.stat(version.__file__)
    facts = [
        _read("/proc/sys/kernel/random/boot_id"),
        [_namespace(kind) for kind in _NAMESPACES],
        (root.st_dev, root.st_ino),
        [_read(f"/proc/self/{name}") for name in _FILES],
        [
            line
            for line in _read("/proc/self/status").split(b"\n")
            if line.startswith(_STATUS_AND_MASKS)
        ],
        [line[_HARD_LIMIT] for line in _read("/proc/self/limits").split(b"\n")],
        _read("/proc/self/numa_maps", 64).split()[1:2],  # The policy, as `numactl` sets it.
        (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
        sorted(each for each in _variables() if each.startswith(_VARIABLES)),
        (version.RELEASE, version.PROTOCOL, installed.st_ino, installed.st_mtime_ns),
        (sys.executable, sys.path, sys.getfilesystemencoding()),
    ]
    return digest(ascii(facts).encode())


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=12, usedforsecurity=False).hexdigest()


def _variables() -> list[bytes]:
    return [name + b"=" + value for name, value in os.environb.items()]


def _namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}")
    except OSError:  # This kernel has none of that kind.
        return ""


def _read(path: str, size: int = 1 << 16) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
