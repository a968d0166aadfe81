"""Which of a node's GPUs each of its ranks gets."""

from collections.abc import Sequence

from pyrun.mappers.hardware import Masks


def assign_gpus(
    masks: Masks, bindings: Sequence[int], per_rank: int, used: Sequence[int]
) -> list[list[int]]:
    """Devices for each local rank, given its binding (0 if none). There must be enough.

    Every rank gets its near devices before any gets a far one, which might be another's near one.
    """
    near = [masks.of(gpu.cpus) for gpu in masks.topology.gpus]
    free = [index for index in range(len(near)) if index not in used]
    packages = masks.levels["package"]
    own_package = [sum(each for each in packages if each & binding) for binding in bindings]
    given: list[list[int]] = [[] for _ in bindings]
    for reaches in (bindings, own_package, [None] * len(bindings)):
        for reach, devices in zip(reaches, given, strict=True):
            chosen = [index for index in free if reach is None or near[index] & reach]
            for index in chosen[: per_rank - len(devices)]:
                free.remove(index)
                devices.append(index)
    return [sorted(devices) for devices in given]
