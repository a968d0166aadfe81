"""What this machine has, within the CPUs that we are allowed; or what a description says."""

import os
from collections.abc import Mapping

from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.topology import Gpu, Topology

# The first that is set counts.
VISIBLE_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def count_cpus() -> tuple[int, int]:
    """Cores and hardware threads. It reads one small file for each core, and no topology."""
    allowed = os.sched_getaffinity(0)
    left, cores = set(allowed), 0
    while left:
        cores += 1
        left.difference_update(_siblings(left.pop()))
    return cores, len(allowed)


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
                "Install pyhwloc, which needs Python 3.12 and glibc 2.34.",
            ) from None
        from pyrun.mappers.sysfs import read_machine

        topology = read_machine(os.sched_getaffinity(0))
    else:
        allowed = os.sched_getaffinity(0)
        topology = hwloc.read_machine(allowed) if source is None else hwloc.read_source(source)
    return topology.replace(gpus=_visible(topology.gpus, environ))


def _visible(gpus: tuple[Gpu, ...], environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    """An inherited list is believed, even of devices that the topology does not show."""
    variable = next((name for name in VISIBLE_GPU_VARIABLES if name in environ), None)
    if variable is None:
        return gpus
    known = {gpu.name: gpu for gpu in gpus}
    visible = []
    for name in map(str.strip, environ[variable].split(",")):
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break  # As in CUDA, an entry such as -1 ends the list.
        visible.append(known.get(name, Gpu(name)))
    return tuple(dict.fromkeys(visible))
