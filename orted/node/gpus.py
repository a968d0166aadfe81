"""The variables that say which GPUs a rank sees."""

from collections.abc import Mapping

from pyrun.mappers.machine import (
    CUDA_LIST,
    GPU_LISTS,
    HIP_LIST,
    ROCR_LIST,
    gpu_entries,
    gpu_lists,
    is_scheduled,
    ungranted_gpu_lists,
)

_ORDER = "CUDA_DEVICE_ORDER"


def for_node(
    env: Mapping[str, str], callers: Mapping[str, str], daemons: Mapping[str, str], own_host: bool
) -> dict[str, str]:
    """`env` with the lists for all of a job's ranks on this node, which may be the caller's own."""
    lists = gpu_lists(callers) or gpu_lists(daemons)
    if not own_host and is_scheduled(callers):
        # A scheduler grants each node its own GPUs, and a user's choice holds within them.
        lists = gpu_lists(daemons)
        for name, text in ungranted_gpu_lists(callers).items():
            chosen, granted = gpu_entries(text), gpu_entries(lists.get(name, text))
            both = ",".join(entry for entry in chosen if entry in granted)
            lists[name] = both or (lists[name] if chosen else text)
    return {name: value for name, value in env.items() if name not in GPU_LISTS} | lists


def for_rank(
    indexes: tuple[int, ...], daemons: Mapping[str, str], base: Mapping[str, str]
) -> dict[str, str]:
    """The lists that show a rank only the GPUs that the map gives it.

    The indexes count the daemon's devices, whatever the caller listed: so they are booked.
    """
    cuda = _pick(indexes, daemons, CUDA_LIST)
    # ROCm filters twice: HIP's list, or else CUDA's, counts within what ROCR's has left.
    hip = _pick(indexes, daemons, HIP_LIST) if HIP_LIST in daemons else cuda
    within_rocr = tuple(map(int, hip)) if "".join(hip).isdecimal() else indexes
    if daemons.get(ROCR_LIST) == daemons.get(HIP_LIST, daemons.get(CUDA_LIST)):
        within_rocr = indexes  # Slurm, unless told the vendor, gives both the same list.
    env = {
        CUDA_LIST: ",".join(cuda),
        ROCR_LIST: ",".join(_pick(within_rocr, daemons, ROCR_LIST)),
        HIP_LIST: ",".join(map(str, range(len(indexes)))),
    }
    # A number must mean one device to all jobs. The topology counts by bus, and CUDA by speed.
    if CUDA_LIST not in daemons:
        env[_ORDER] = "PCI_BUS_ID"
    elif _ORDER in daemons or _ORDER in base:
        env[_ORDER] = daemons.get(_ORDER, "FASTEST_FIRST")
    return env


def _pick(indexes: tuple[int, ...], lists: Mapping[str, str], name: str) -> list[str]:
    """A list that is too short is the other vendor's, and the map was not made from it."""
    devices = gpu_entries(lists.get(name, ""))
    return [devices[index] if max(indexes) < len(devices) else str(index) for index in indexes]
