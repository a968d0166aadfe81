"""The variables that say which GPUs a rank sees."""

from collections.abc import Mapping, Sequence

from pyrun.mappers.gpu_lists import (
    CUDA_LIST,
    GPU_LISTS,
    HIP_LIST,
    ROCR_LIST,
    ZE_HIERARCHY,
    ZE_LIST,
    gpu_entries,
    lists_on_node,
)
from pyrun.protocol.errors import UsageError
from pyrun.protocol.topology import Gpu

_ORDER = "CUDA_DEVICE_ORDER"


def for_node(
    env: Mapping[str, str], callers: Mapping[str, str], daemons: Mapping[str, str], own_host: bool
) -> dict[str, str]:
    """`env` with the lists for all of a job's ranks on this node, which may be the caller's own."""
    lists = lists_on_node(callers, daemons, own_host)
    return {name: value for name, value in env.items() if name not in GPU_LISTS} | lists


def for_rank(
    indexes: tuple[int, ...],
    devices: Sequence[Gpu],
    daemons: Mapping[str, str],
    base: Mapping[str, str],
) -> dict[str, str]:
    """The lists that show a rank only the GPUs that the map gives it.

    The indexes count the daemon's devices, whatever the caller listed: so they are booked.
    """
    own = [devices[index] for index in indexes] if max(indexes) < len(devices) else []
    if own and own[0].vendor == "intel":
        return {ZE_LIST: ",".join(_ze_entry(gpu, base) for gpu in own)}
    cuda = _pick(indexes, daemons, CUDA_LIST)
    if own and own[0].vendor == "nvidia":
        cuda = [gpu.name for gpu in own]  # A MIG instance has no number.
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


def _ze_entry(gpu: Gpu, base: Mapping[str, str]) -> str:
    number, tile = min(names := (gpu.name, *gpu.aliases), key=_is_tile), max(names, key=_is_tile)
    if base.get(ZE_HIERARCHY) != "COMPOSITE":
        return number
    return tile if "." in base.get(ZE_LIST, "") else tile.partition(".")[0]


def _is_tile(name: str) -> bool:
    return "." in name


def for_local_rank(local_rank: int, env: Mapping[str, str]) -> dict[str, str]:
    """The lists that leave a rank one of the GPUs in `env`: that of its local rank."""
    chosen = {CUDA_LIST: str(local_rank)}
    for name in env.keys() & {CUDA_LIST, HIP_LIST}:  # HIP's list wins over CUDA's.
        entries = gpu_entries(name, env[name])
        if local_rank >= len(entries):
            raise UsageError(
                f"--virtual-local-rank needs a GPU for local rank {local_rank}, but "
                f"{name}={env[name]} lists {len(entries)}.",
                "Start fewer ranks on each node, or list more GPUs.",
            )
        chosen[name] = entries[local_rank]
    return chosen


def _pick(indexes: tuple[int, ...], lists: Mapping[str, str], name: str) -> list[str]:
    """A list that is too short is the other vendor's, and the map was not made from it."""
    devices = gpu_entries(name, lists.get(name, ""))
    return [devices[index] if max(indexes) < len(devices) else str(index) for index in indexes]
