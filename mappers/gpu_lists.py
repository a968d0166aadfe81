"""The variables that list GPUs, read as CUDA, ROCm, Level Zero and torchrun read them."""

from collections.abc import Iterator, Mapping, Sequence

from pyrun.protocol.topology import Gpu, Topology

CUDA_LIST = "CUDA_VISIBLE_DEVICES"
ROCR_LIST = "ROCR_VISIBLE_DEVICES"
HIP_LIST = "HIP_VISIBLE_DEVICES"
ZE_LIST = "ZE_AFFINITY_MASK"
GPU_LISTS = (CUDA_LIST, ROCR_LIST, HIP_LIST, ZE_LIST)
ZE_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"  # With COMPOSITE, numbers count cards, and not tiles.
SCHEDULERS_JOB = (
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"),
    *("FLUX_JOB_ID", "FLUX_URI"),  # A batch script has only the second.
)
_UUID_KINDS = ("GPU-", "MIG-")


def gpu_lists(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in GPU_LISTS if name in environ}


def gpu_entries(variable: str, text: str) -> list[str]:
    """Those that count, with numbers in their plainest form."""
    words = [word.strip() for word in text.split(",")]
    if variable == ZE_LIST:  # CARD.TILE is an entry too.
        valid = (word for word in words if all(map(_is_number, word.split(".", 1))))
        return list(dict.fromkeys(".".join(map(_number, word.split("."))) for word in valid))
    # ROCR's list may mix numbers and UUIDs. In the others, the first entry sets the kind for all.
    kinds = tuple(kind for kind in _UUID_KINDS if variable == ROCR_LIST or text.startswith(kind))
    entries: list[str] = []
    for word in words:
        number = _number(word) if variable == ROCR_LIST or not kinds else ""
        entry = word if word.startswith(kinds) else number
        if entry in entries:
            return entries if variable == ROCR_LIST else []
        if not entry:
            break  # Such as -1.
        entries.append(entry)
    return entries


def _is_number(word: str) -> bool:
    return word.isascii() and word.isdecimal()


def _number(word: str) -> str:
    """As strtoul reads it, so that 1gpu is 1. Empty if there is none."""
    word = word.removeprefix("+")
    digits = word[: len(word) - len(word.lstrip("0123456789"))]
    return digits.lstrip("0") or digits[:1]


def flaws(environ: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each list that does not mean what it seems to."""
    for name, text in gpu_lists(environ).items():
        words, entries = text.rstrip(",").split(","), gpu_entries(name, text)
        if not entries and len(words) > 1 and gpu_entries(name, words[0]):
            yield f"{name}={text} repeats an entry, and so hides all GPUs."
        elif entries and len(entries) < len(words):
            yield f"Of {name}={text}, only {','.join(entries)} counts."
    hip, rocr = (environ.get(name, "").count(",") for name in (HIP_LIST, ROCR_LIST))
    if ROCR_LIST in environ and hip > rocr:
        yield f"{HIP_LIST} counts within {ROCR_LIST}, but is longer, which PyTorch refuses."


def listed_gpus(environ: Mapping[str, str], gpus: Sequence[Gpu]) -> list[str] | None:
    """The entries that the variables leave a program of these GPUs' vendor; None is all."""
    cuda, rocr, hip, ze = (gpu_entries(n, environ[n]) if n in environ else None for n in GPU_LISTS)
    vendor = _vendor(environ, gpus)
    if vendor == "nvidia":
        return cuda
    if vendor == "intel":
        ze = ze if environ.get(ZE_LIST) else None  # An empty mask hides nothing.
        if environ.get(ZE_HIERARCHY) != "COMPOSITE":
            return ze
        # A card goes by its first tile.
        if ze is None:
            return [name for gpu in gpus for name in (gpu.name, *gpu.aliases) if name[-2:] == ".0"]
        return [entry if "." in entry else f"{entry}.0" for entry in ze]
    # ROCm filters twice: HIP's list, or else CUDA's, counts within what ROCR's has left.
    inner = cuda if hip is None else hip
    if rocr is None or inner is None or inner == rocr:  # Slurm may give both the same list.
        return inner if rocr is None else rocr
    by_place = {str(place): entry for place, entry in enumerate(rocr)}
    return [by_place.get(each, each) for each in inner if each in by_place or not each.isdecimal()]


def _vendor(environ: Mapping[str, str], gpus: Sequence[Gpu]) -> str:
    """An integrated chip tells less than a list does: the GPUs may be hidden from us, as in WSL."""
    if not all(gpu.integrated for gpu in gpus):
        return gpus[0].vendor
    if gpus and gpus[0].vendor == "amd":
        return "amd"  # ROCm reads CUDA's list too.
    if CUDA_LIST in environ:
        return "nvidia"
    if ROCR_LIST in environ or HIP_LIST in environ:
        return "amd"
    return "intel" if ZE_LIST in environ else "nvidia"


def usable_entries(names: list[str], gpus: Sequence[Gpu]) -> list[str]:
    """A list ends before the first entry that selects none of all the `gpus` that a node has.

    It is believed where we cannot tell: if the node shows no GPU, or not its GPUs' UUIDs, or has
    MIG instances, which drivers number in different ways.
    """
    if all(gpu.integrated for gpu in gpus) or any(gpu.name.startswith("MIG-") for gpu in gpus):
        return names
    if gpus[0].vendor == "intel":  # Level Zero passes over such an entry.
        return [name for name in names if find_gpu(gpus, name) is not None]
    knows_uuids = all(gpu.aliases for gpu in gpus)
    for place, name in enumerate(names):
        checkable = name.isdecimal() or (knows_uuids and name.startswith("GPU-"))
        if checkable and find_gpu(gpus, name) is None:
            return names[:place]
    return names


def with_listed_gpus(topology: Topology, environ: Mapping[str, str]) -> Topology:
    """With just the GPUs that the variables leave, in their order and by their names."""
    names = listed_gpus(environ, topology.gpus)
    if names is None:
        return topology
    vendor = _vendor(environ, topology.gpus)
    gpus = [gpu for gpu in topology.gpus if gpu.vendor == vendor]
    visible: dict[int | str, Gpu] = {}
    for name in usable_entries(names, gpus):
        index = find_gpu(gpus, name)
        if index in visible:
            break  # By two names: the list is wrong from here on.
        if index is None:
            visible[name] = Gpu(name, vendor=vendor)
        else:
            gpu = gpus[index]
            others = tuple(each for each in (gpu.name, *gpu.aliases) if each != name)
            visible[index] = gpu.replace(name=name, aliases=others, integrated=False)
    return topology.replace(gpus=tuple(visible.values()), gpus_listed=True)


def find_gpu(gpus: Sequence[Gpu], name: str) -> int | None:
    """The index of the one device that a list's entry selects. A UUID may be cut short."""

    def fits(known: str) -> bool:
        return known == name or (name.startswith(_UUID_KINDS) and known.startswith(name))

    found = [index for index, gpu in enumerate(gpus) if any(map(fits, (gpu.name, *gpu.aliases)))]
    return found[0] if len(found) == 1 else None


def is_scheduled(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in SCHEDULERS_JOB)


def ungranted_gpu_lists(environ: Mapping[str, str]) -> dict[str, str]:
    """The lists that are the user's own, and not just the GPUs that a scheduler gave this node."""
    if "SLURM_JOB_ID" not in environ:
        return {}  # The other schedulers leave no sign by which to tell the two apart.
    granted = environ.get("SLURM_JOB_GPUS", "")

    def is_grant(entries: list[str]) -> bool:
        if "SLURM_STEP_GPUS" in environ:  # A task of a step may be given any part of them.
            return bool(entries)
        # Only the count tells: where a cgroup hides the others, they are numbered from 0.
        return bool(granted) and len(entries) == granted.count(",") + 1

    lists = gpu_lists(environ).items()
    return {name: text for name, text in lists if not is_grant(gpu_entries(name, text))}


def lists_on_node(
    callers: Mapping[str, str], daemons: Mapping[str, str], own_host: bool
) -> dict[str, str]:
    """Those for all of a job's ranks on a node, which may be the caller's own."""
    lists = gpu_lists(callers) or gpu_lists(daemons)
    if not own_host and is_scheduled(callers):
        # A scheduler grants each node its own GPUs, and a user's choice holds within them.
        lists = gpu_lists(daemons)
        for name, text in ungranted_gpu_lists(callers).items():
            chosen, granted = gpu_entries(name, text), gpu_entries(name, lists.get(name, text))
            both = ",".join(entry for entry in chosen if entry in granted)
            lists[name] = both or (lists[name] if chosen else text)
    return lists
