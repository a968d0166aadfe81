"""What this machine has, within the CPUs that we are allowed; or what a description says."""

import os
from collections.abc import Mapping
from functools import cache

from pyrun.mappers.gpu_lists import with_listed_gpus
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.topology import Topology


def count_cpus() -> tuple[int, int]:
    """Cores and hardware threads."""
    core_of = cores_by_cpu()
    return len(set(core_of.values())), len(core_of)


def cores_by_cpu() -> dict[int, int]:
    """For each of our hardware threads, the first of its core: cores differ in their numbers of
    them. It reads one small file for each core, and no topology."""
    allowed, core_of = os.sched_getaffinity(0), dict[int, int]()
    for cpu in sorted(allowed):
        if cpu not in core_of:
            core_of |= dict.fromkeys(allowed.intersection([cpu, *_siblings(cpu)]), cpu)
    return core_of


@cache
def _siblings(cpu: int) -> list[int]:
    try:
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", "rb") as file:
            return expand_numbers(file.read().decode().strip())
    except OSError:  # Some sandboxes hide it; each thread then counts as a core.
        return []


def read_topology(source: str | None = None, environ: Mapping[str, str] = os.environ) -> Topology:
    """This machine, or `source`: an hwloc XML file, or a synthetic description."""
    try:
        from pyrun.mappers import hwloc
    except (ImportError, OSError) as error:  # The latter if its library does not load.
        if source is not None:
            raise UsageError(
                f"--topology needs pyhwloc, which cannot be imported: {error}.",
                "Install pyrun with its extra `hwloc`, as in `pip install '.[hwloc]'`. "
                "That needs Python 3.12, and before glibc 2.34 it builds from source.",
            ) from None
        from pyrun.mappers.sysfs import read_machine

        topology = read_machine(os.sched_getaffinity(0))
    else:
        allowed = os.sched_getaffinity(0)
        topology = hwloc.read_machine(allowed) if source is None else hwloc.read_source(source)
    return with_listed_gpus(topology, environ)


@cache
def own_topology() -> Topology:
    """A daemon's: the indexes in all its jobs' maps count these GPUs."""
    return read_topology()
