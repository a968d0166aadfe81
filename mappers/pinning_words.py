"""The words in which Hydra, PALS and Intel MPI ask for a binding. Each comes to a `Pinning`."""

from collections.abc import Iterable, Mapping

from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt, expand_numbers, fold_numbers, natural
from pyrun.protocol.placement import Pinning

MAX_LISTED_CPUS = 1 << 16

_HYDRA_LEVELS = {
    **dict.fromkeys(("machine", "board"), "node"),
    **dict.fromkeys(("socket", "package"), "package"),
    **dict.fromkeys(("numa", "numanode"), "numa"),
    **dict.fromkeys(("hwthread", "pu"), "hwthread"),
    **{f"l{n}{kind}cache": f"l{n}cache" for n in (1, 2, 3) for kind in ("", "d", "u")},
    "core": "core",
    "rr": "platform",
}
_PALS_LEVELS = {
    **dict.fromkeys(("core", "cores"), "core"),
    **dict.fromkeys(("socket", "sockets"), "package"),
    **dict.fromkeys(("depth", "thread", "threads"), "platform"),
    "numa": "numa",
}
_INTEL_LEVELS = {
    **dict.fromkeys(("socket", "sock", "allsocks", "allsockets"), "package"),
    **dict.fromkeys(("core", "allcores"), "core"),
    **dict.fromkeys(("unit", "all"), "hwthread"),
    **dict.fromkeys(("cache", "cache3"), "l3cache"),
    "cache1": "l1cache",
    "cache2": "l2cache",
    "numa": "numa",
    "node": "node",
}
_INTEL_ORDERS = ("bunch", "compact", "scatter", "spread")
# What follows I_MPI_PIN in the names of the variables that are obeyed.
INTEL_ENDINGS = ("", "_DOMAIN", "_PROCESSOR_LIST", "_PROCESSOR_EXCLUDE_LIST", "_ORDER", "_CELL")
OFF = ("0", "off", "no", "false", "disable")


def is_hydras(text: str) -> bool:
    """Whether Hydra knows this value of -bind-to or -map-by."""
    word, colon, rest = text.lower().partition(":")
    return word in ("none", "user") or (word in _HYDRA_LEVELS and (not colon or rest.isdecimal()))


def hydra_pinning(binding: str, mapping: str | None, source: str) -> Pinning | None:
    word, _, rest = binding.lower().partition(":")
    if word == "none":
        return None
    if word == "user":
        lists = [_cpus(each.replace("+", ","), source, "user:0+1,2-3") for each in rest.split(",")]
        return Pinning("listed", source, lists=tuple(lists), wraps=False)
    level, size = _hydra_objects(binding, source)
    if mapping in (None, "none") or level == "platform":
        return Pinning("stride", source, level, size)
    return Pinning("stride", source, level, size, *_hydra_objects(mapping or "", source))


def _hydra_objects(text: str, source: str) -> tuple[str, int]:
    word, colon, count = text.lower().partition(":")
    if word not in _HYDRA_LEVELS:
        raise UsageError(
            f"In {source}, {excerpt(word)} is not known.",
            "Use none, socket, numa, l3cache, core, hwthread, rr or user:LIST. For CPUs near a "
            "GPU, write --map-by numa --gpus-per-rank 1.",
        )
    return _HYDRA_LEVELS[word], _count(count, source) if colon else 1


def pals_pinning(binding: str, depth: int, source: str) -> Pinning | None:
    word, _, rest = binding.lower().partition(":")
    if word in ("none", "no"):
        return None
    if word == "list":
        lists = [_cpus(each, source, "list:0-3:4-7") for each in rest.split(":")]
        return Pinning("listed", source, lists=tuple(lists))
    if word == "mask":
        return _masks(rest.replace(":", ",").split(","), source)
    if word.isdecimal():  # Intel MPI's form.
        return Pinning("domains", source, "hwthread", _count(word, source))
    if word not in _PALS_LEVELS:
        raise UsageError(
            f"In {source}, {excerpt(word)} is not known.",
            "Use none, depth, thread, core, numa, socket, list:CPUS:CPUS or mask:MASK,MASK.",
        )
    level = _PALS_LEVELS[word]
    size = _count(rest, source) if rest else depth if level in ("core", "platform") else 1
    return Pinning("stride", source, level, size)


def intel_pinning(variables: Mapping[str, str]) -> Pinning | None:
    given = {end: text for end in INTEL_ENDINGS if (text := variables.get("I_MPI_PIN" + end))}
    if not given or given.get("", "").lower() in OFF:
        return None
    source = " ".join(f"I_MPI_PIN{end}={excerpt(text)}" for end, text in given.items())
    given = {end: text.lower().replace(" ", "") for end, text in given.items()}
    listed = given.get("_PROCESSOR_LIST", "")
    if listed[:1].isdigit():
        cpus = expand_numbers(_cpus(listed, source, "0,2,4-7"))
        return Pinning("listed", source, lists=tuple(map(str, cpus)))
    domain, _, layout = (listed or given.get("_DOMAIN", "auto")).partition(":")
    if domain.startswith("["):
        return _masks(domain.strip("[]").split(","), source)
    compact = layout == "compact" and domain != "auto"
    order = given.get("_ORDER", "compact" if compact else "bunch").replace("range", "bunch")
    if listed or layout == "scatter":
        order = layout.removeprefix("map=") or order
    elif layout not in ("", "compact", "platform"):
        order = layout
    cell = given.get("_CELL", "unit")
    threads = natural(variables.get("OMP_NUM_THREADS", "").partition(",")[0])
    sizes = {"auto": 0, "omp": threads or 0, **dict.fromkeys(_INTEL_LEVELS, 1)}
    size = sizes.get(domain, natural(domain) or None)
    if size is None or order not in _INTEL_ORDERS or cell not in ("unit", "core"):
        raise UsageError(
            f"pyrun cannot bind ranks by {source}.",
            "Give a domain of auto, omp, core, cache3, numa, socket, node, a size or [masks]; or a "
            f"list of CPUs, all, allcores or allsocks; an order of {', '.join(_INTEL_ORDERS)}; "
            "and a cell of unit or core.",
        )
    excluded = given.get("_PROCESSOR_EXCLUDE_LIST")
    return Pinning(
        *("domains", source, _INTEL_LEVELS.get(domain, _INTEL_LEVELS[cell]), size),
        order=order,
        excluded=_cpus(excluded, source, "0,2,4-7") if excluded else "",
    )


def _masks(texts: Iterable[str], source: str) -> Pinning:
    lists = []
    for text in texts:
        digits = text.removeprefix("0x")
        if digits.strip("0123456789abcdef") or not digits.strip("0"):
            raise UsageError(
                f"In {source}, {excerpt(text)} is not a mask of CPUs.", "Write it like 0xf0."
            )
        bits = reversed(f"{int(digits, 16):b}")
        lists.append(fold_numbers(cpu for cpu, bit in enumerate(bits) if bit == "1"))
    return Pinning("listed", source, lists=tuple(lists))


def _cpus(text: str, source: str, example: str) -> str:
    try:
        if expand_numbers(text, MAX_LISTED_CPUS):
            return text
    except UsageError:
        pass
    raise UsageError(
        f"In {source}, {excerpt(text)} is not a list of CPUs.", f"Write it like {example}."
    )


def _count(text: str, source: str) -> int:
    if not (count := natural(text)) or count > MAX_LISTED_CPUS:
        raise UsageError(f"In {source}, {excerpt(text)} is not a count.", "Use a number from 1.")
    return count
