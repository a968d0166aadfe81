"""Which of a node's GPUs a job may have, and which each of its ranks gets.

A GPU is known by its index among those that the node's daemon sees, which is the same for all
jobs. A caller's own list only chooses among them, and gives their order.
"""

from collections.abc import Sequence

from pyrun.mappers.gpu_lists import find_gpu, listed_gpus, usable_entries
from pyrun.mappers.hardware import Masks
from pyrun.protocol.placement import NodeOffer, Placement
from pyrun.protocol.topology import Gpu, Topology


def node_gpus(described: Topology | None, reported: Topology | None) -> tuple[Gpu, ...]:
    """A daemon's list of devices holds even on a node that --topology describes."""
    if described is None:
        return reported.gpus if reported else ()
    if not (reported and reported.gpus_listed):
        return described.gpus
    found = ((gpu, find_gpu(described.gpus, gpu.name)) for gpu in reported.gpus)
    return tuple(
        gpu.replace(cpus=() if index is None else described.gpus[index].cpus)
        for gpu, index in found
    )


def allowed_gpus(placement: Placement, offer: NodeOffer, gpus: Sequence[Gpu]) -> list[int]:
    """The indexes of those that the caller listed, in its order; without a list, of all."""
    every, lists = [i for i, gpu in enumerate(gpus) if not gpu.integrated], placement.gpu_lists
    # A CPU's graphics serves where it is alone, and a job has to have a GPU.
    if not (every or (placement.takes_all_gpus and placement.policy.per_device == "auto")):
        every = list(range(len(gpus)))
    if lists is None:
        return every
    own_grant = lists.elsewhere is not None and offer.hostname != lists.host
    variables = lists.elsewhere if own_grant else lists.here
    names = listed_gpus(variables or {}, gpus)
    if names is None:
        return every
    if len(offer.gpu_aliases) == len(gpus):
        pairs = zip(gpus, offer.gpu_aliases, strict=True)
        gpus = [gpu.replace(aliases=aliases or gpu.aliases) for gpu, aliases in pairs]
    if not (offer.topology and offer.topology.gpus_listed):
        names = usable_entries(names, gpus)
    found = dict.fromkeys(find_gpu(gpus, name) for name in names)
    allowed = [index for index in found if index is not None]
    # The caller chose among its own node's GPUs, and this one was granted others.
    return every if own_grant and names and not allowed else allowed


def assign_gpus(
    masks: Masks, gpus: Sequence[Gpu], free: Sequence[int], bindings: Sequence[int], per_rank: int
) -> list[list[int]]:
    """Devices for each local rank, given its binding (0 if none). There must be enough.

    Every rank gets its near devices before any gets a far one, which might be another's near one.
    """
    near = [masks.of(gpu.cpus) for gpu in gpus]
    left = list(free)
    packages = masks.levels["package"]
    own_package = [sum(each for each in packages if each & binding) for binding in bindings]
    given: list[list[int]] = [[] for _ in bindings]
    for reaches in (bindings, own_package, [None] * len(bindings)):
        for reach, devices in zip(reaches, given, strict=True):
            chosen = [index for index in left if reach is None or near[index] & reach]
            for index in chosen[: per_rank - len(devices)]:
                left.remove(index)
                devices.append(index)
    return [sorted(devices, key=free.index) for devices in given]
