"""What this machine has, within the CPUs that we are allowed; or what a description says."""

import os
from collections.abc import Mapping, Sequence

from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import expand_numbers
from pyrun.protocol.topology import Gpu, Topology

CUDA_LIST = "CUDA_VISIBLE_DEVICES"
ROCR_LIST = "ROCR_VISIBLE_DEVICES"
HIP_LIST = "HIP_VISIBLE_DEVICES"
GPU_LISTS = (CUDA_LIST, ROCR_LIST, HIP_LIST)
_SCHEDULERS_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "FLUX_JOB_ID")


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
                "Install pyrun with its extra `hwloc`, as in `pip install '.[hwloc]'`. "
                "That needs Python 3.12, and before glibc 2.34 it builds from source.",
            ) from None
        from pyrun.mappers.sysfs import read_machine

        topology = read_machine(os.sched_getaffinity(0))
    else:
        allowed = os.sched_getaffinity(0)
        topology = hwloc.read_machine(allowed) if source is None else hwloc.read_source(source)
    return with_listed_gpus(topology, environ)


def with_listed_gpus(topology: Topology, environ: Mapping[str, str]) -> Topology:
    """An inherited list is believed, even of devices that the topology does not show."""
    names = listed_gpus(environ, topology.gpus)
    if names is None:
        return topology
    visible: dict[int | str, Gpu] = {}
    for name in names:
        index = find_gpu(topology.gpus, name)
        if index in visible:
            break  # By number and by UUID: the list is wrong from here on.
        if index is None:
            visible[name] = Gpu(name, amd=any(gpu.amd for gpu in topology.gpus))
        else:
            gpu = topology.gpus[index]
            others = tuple(each for each in (gpu.name, *gpu.aliases) if each != name)
            visible[index] = gpu.replace(name=name, aliases=others)
    return topology.replace(gpus=tuple(visible.values()), gpus_listed=True)


def find_gpu(gpus: Sequence[Gpu], name: str) -> int | None:
    """The index of the one device that a list's entry selects. A UUID may be cut short."""

    def fits(known: str) -> bool:
        return known == name or (not name.isdecimal() and known.startswith(name))

    found = [index for index, gpu in enumerate(gpus) if any(map(fits, (gpu.name, *gpu.aliases)))]
    return found[0] if len(found) == 1 else None


def gpu_lists(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in GPU_LISTS if name in environ}


def gpu_entries(text: str) -> list[str]:
    entries = []
    for entry in map(str.strip, text.split(",")):
        if entry.isascii() and entry.isdecimal():
            entries.append(entry.lstrip("0") or "0")
        elif entry.startswith(("GPU-", "MIG-")):
            entries.append(entry)
        else:
            break  # As in CUDA, an entry such as -1 ends the list.
    return list(dict.fromkeys(entries))


def listed_gpus(environ: Mapping[str, str], gpus: Sequence[Gpu]) -> list[str] | None:
    """The entries that the variables leave a program of these GPUs' vendor; None is all."""
    cuda, rocr, hip = (gpu_entries(environ[n]) if n in environ else None for n in GPU_LISTS)
    if cuda is not None and not any(gpu.amd for gpu in gpus):
        return cuda
    # ROCm filters twice: HIP's list, or else CUDA's, counts within what ROCR's has left.
    inner = cuda if hip is None else hip
    if rocr is None or inner is None or inner == rocr:  # Slurm may give both the same list.
        return inner if rocr is None else rocr
    by_place = {str(place): entry for place, entry in enumerate(rocr)}
    return [by_place.get(each, each) for each in inner if each in by_place or not each.isdecimal()]


def is_scheduled(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in _SCHEDULERS_JOB)


def ungranted_gpu_lists(environ: Mapping[str, str]) -> dict[str, str]:
    """The lists that are the user's own, and not just the GPUs that Slurm gave this node."""
    granted = environ.get("SLURM_JOB_GPUS", "")

    def is_grant(entries: list[str]) -> bool:
        if "SLURM_STEP_GPUS" in environ:  # A task of a step may be given any part of them.
            return bool(entries)
        # Only the count tells: where a cgroup hides the others, they are numbered from 0.
        return bool(granted) and len(entries) == granted.count(",") + 1

    lists = gpu_lists(environ).items()
    return {name: text for name, text in lists if not is_grant(gpu_entries(text))}
