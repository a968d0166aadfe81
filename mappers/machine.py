"""What this machine has, within the CPUs that we are allowed."""

import os
from collections.abc import Mapping

from pyrun.protocol.topology import Topology


def count_cpus() -> tuple[int, int]:
    """Cores and hardware threads. It reads one small file for each core, and no topology."""
    allowed = os.sched_getaffinity(0)
    left, cores = set(allowed), 0
    while left:
        cpu = left.pop()
        cores += 1
        left.difference_update(_siblings(cpu))
    return cores, len(allowed)


def _siblings(cpu: int) -> list[int]:
    from pyrun.protocol.hostlist import expand_numbers

    try:
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", "rb") as file:
            return expand_numbers(file.read().decode().strip())
    except OSError:  # Some sandboxes hide it; each thread then counts as a core.
        return []


def read_topology(source: str | None = None, environ: Mapping[str, str] = os.environ) -> Topology:
    cpus = tuple((cpu,) for cpu in sorted(os.sched_getaffinity(0)))
    whole = (tuple(cpu for (cpu,) in cpus),)
    return Topology(whole, whole, (), (), (), cpus, cpus)
