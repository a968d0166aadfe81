"""The limits that a job's ranks would have on this node, and whether they are enough."""

import mmap
import os
import resource
from collections.abc import Iterator

from pyrun.orted.system.limits import check_descriptors, limits_for
from pyrun.protocol.check import Finding
from pyrun.protocol.errors import LimitError
from pyrun.protocol.job import JobSpec

_COUNTS = {"open files": resource.RLIMIT_NOFILE, "processes": resource.RLIMIT_NPROC}
_SIZES = {"stack": resource.RLIMIT_STACK, "locked memory": resource.RLIMIT_MEMLOCK}
_UNLIMITED = float("inf")


def inspect_limits(spec: JobSpec, ranks: int) -> Iterator[Finding]:
    asked = limits_for(spec, spec.host == os.uname().nodename)

    def limit(number: int) -> float:
        soft, hard = resource.getrlimit(number)
        both = asked[number][0] if number in asked else soft, hard
        return min(_UNLIMITED if each == resource.RLIM_INFINITY else each for each in both)

    shown = [f"{name} {_count(limit(number))}" for name, number in _COUNTS.items()]
    shown += [f"{name} {_size(limit(number))}" for name, number in _SIZES.items()]
    yield Finding("limits", "ok", ", ".join(shown))
    try:
        check_descriptors(ranks, 0)
    except LimitError as error:
        yield Finding("limits", "failed", error.message, error.remedy)
    if os.geteuid() and ranks >= (most := limit(resource.RLIMIT_NPROC)):  # Root is exempt.
        cause = f"{ranks} ranks on one node pass the limit of {most} processes."
        remedy = "Raise it (ulimit -u), or put fewer ranks on each node."
        yield Finding("limits", "failed", cause, remedy)
    locked, memory = limit(resource.RLIMIT_MEMLOCK), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if os.path.isdir("/dev/infiniband") and locked < memory / 2:
        cause = f"Locked memory is limited to {_size(locked)}, and InfiniBand needs much of it."
        yield Finding("limits", "warning", cause, _raising_memlock(locked))


def _raising_memlock(limit: float) -> str:
    """Ranks cannot pass their daemon's hard limit, which comes from whatever started it."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if hard == resource.RLIM_INFINITY or hard > limit:
        return "Run `ulimit -l hard` before pyrun, and in the login scripts of other hosts."
    if "SLURM_STEP_ID" in os.environ:
        return "Give Slurm PropagateResourceLimitsExcept=MEMLOCK, and slurmd a higher limit."
    if "SGE_JOB_SPOOL_DIR" in os.environ:
        return "Grid Engine needs H_MEMORYLOCKED=infinity among its execd_params."
    if "INVOCATION_ID" in os.environ:
        return "Set LimitMEMLOCK=infinity in the daemon's unit, and in user@.service."
    return "Set memlock to unlimited in limits.conf there; for Docker, --ulimit memlock=-1."


def _count(limit: float) -> str:
    """Rounded, for the limit on processes follows a host's memory, and like hosts should fold."""
    if limit == _UNLIMITED:
        return "unlimited"
    return f"{limit // 1000}k" if limit >= 10_000 else str(limit)


def _size(limit: float) -> str:
    if limit == _UNLIMITED:
        return "unlimited"
    return f"{limit // (1 << 20)}M" if limit >= 1 << 20 else f"{limit // 1024}K"
