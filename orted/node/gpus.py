"""The variables that say which GPUs a rank sees."""

from collections.abc import Mapping

from pyrun.protocol.errors import MappingError

_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def for_node(
    callers: Mapping[str, str], daemons: Mapping[str, str], callers_host: bool
) -> dict[str, str]:
    """The lists that replace the caller's, for all of a job's ranks on this node."""
    # A scheduler grants each node its own GPUs, but a user's choice holds for all nodes.
    return {} if callers_host else {name: daemons[name] for name in _GPU_LISTS if name in daemons}


def for_rank(
    indexes: tuple[int, ...], daemons: Mapping[str, str], base: Mapping[str, str]
) -> dict[str, str]:
    """The lists that show a rank only the GPUs that the map gives it."""
    # The map was made from what the daemon sees, so its lists come first.
    lists = daemons if any(name in daemons for name in _GPU_LISTS) else base
    cuda = _pick(indexes, lists, "CUDA_VISIBLE_DEVICES")
    # ROCm filters twice: HIP's list, or else CUDA's, counts within what ROCR's has left.
    hip = _pick(indexes, lists, "HIP_VISIBLE_DEVICES") if "HIP_VISIBLE_DEVICES" in lists else cuda
    within_rocr = tuple(map(int, hip)) if "".join(hip).isdecimal() else indexes
    if lists.get("ROCR_VISIBLE_DEVICES") == lists.get("CUDA_VISIBLE_DEVICES", ""):
        within_rocr = indexes  # Slurm, unless told the vendor, gives both the same list.
    env = {
        "CUDA_VISIBLE_DEVICES": ",".join(cuda),
        "ROCR_VISIBLE_DEVICES": ",".join(_pick(within_rocr, lists, "ROCR_VISIBLE_DEVICES")),
        "HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(indexes)))),
    }
    if "CUDA_VISIBLE_DEVICES" not in lists and "CUDA_DEVICE_ORDER" not in base:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As the topology counts; CUDA's is by speed.
    return env


def _pick(indexes: tuple[int, ...], lists: Mapping[str, str], name: str) -> list[str]:
    if not lists.get(name):
        return list(map(str, indexes))
    devices = [device.strip() for device in lists[name].split(",")]
    if max(indexes) >= len(devices):
        raise MappingError(
            f"The job needs {max(indexes) + 1} GPUs on a node, but {name} lists {len(devices)}.",
            f"List more in {name}, or ask for fewer with --gpus-per-rank.",
        )
    return [devices[index] for index in indexes]
