"""The words of --map-by, --rank-by and --bind-to, and the options that stand for them."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyrun.mappers.options import PlacementOptions
from pyrun.mappers.pinning_words import MAX_LISTED_CPUS, hydra_pinning, is_hydras
from pyrun.mappers.rules import resolve
from pyrun.mappers.variables import BINDING_VARIABLES, MAPPING_VARIABLES, OVERSUBSCRIBE_VARIABLE
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt, expand_numbers, natural
from pyrun.protocol.placement import DEFAULTS, MAX_RANKS, Pinning, Policy
from pyrun.protocol.topology import LEVELS

_BINDING_FIELDS = {"bind_to", "cpus_per_rank", "cpu_list", "file"}
_LEVEL_WORDS = (*LEVELS, "socket")
_MAP_WORDS = ("slot", "node", *_LEVEL_WORDS, "ppr", "seq", "rankfile")
_MAP_SWITCHES = {
    "span": ("span", True),
    "oversubscribe": ("oversubscribe", True),
    "nooversubscribe": ("oversubscribe", False),
    "hwtcpus": ("thread_cpus", True),
    "corecpus": ("thread_cpus", False),
    "ordered": ("ordered", True),
}
_BIND_SWITCHES = {"overload-allowed": True, "no-overload": False}


class _Choices:
    """The policy's fields so far. Each remembers who set it, to name both sides of a clash."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def set(self, field: str, value: object, source: str) -> None:
        if self.values.setdefault(field, value) != value:
            first = self._sources[field]
            if first == source:
                raise UsageError(f"{source} contradicts itself.", "Keep one of its qualifiers.")
            raise UsageError(f"{first} and {source} contradict each other.", "Keep one of them.")
        self._sources.setdefault(field, source)

    def map_by(self, word: str, source: str, per_object: int | None = None) -> None:
        self.set("map_by", word, source)
        self.set("per_object", per_object, source)


def read_policy(options: PlacementOptions, environ: Mapping[str, str]) -> tuple[Policy, str | None]:
    """The policy, and the file that it names (a rank file or a sequence), if it names one."""
    defaults = _word(options.defaults or "pyrun", DEFAULTS, "--defaults")
    options, choices = _with_hydras_binding(options, defaults), _Choices()
    if options.map_by is not None:
        _parse_mapping(options.map_by, f"--map-by {excerpt(options.map_by)}", choices)
    if options.bind_to is not None:
        _parse_binding(options.bind_to, f"--bind-to {excerpt(options.bind_to)}", choices)
    if options.rank_by is not None:
        _parse_ranking(options.rank_by, f"--rank-by {excerpt(options.rank_by)}", choices)
    _apply_shorthands(options, choices, defaults == "openmpi")
    if options.pinning:
        _refuse_second_binding(options.pinning, choices.values)
        choices.values["pinning"] = options.pinning
    # Open MPI's variables say nothing to other launchers.
    theirs = {} if defaults in ("hydra", "pals") else environ
    values = _platform_defaults(theirs, choices.values) | choices.values
    file = values.pop("file", None)
    policy = Policy(defaults=defaults, mapper=options.mapper, **values)
    _check_qualifiers(policy, file)
    resolve(policy)
    if policy.mapper or policy.map_by not in (None, "pe-list", *_MAP_WORDS):
        from pyrun.mappers.mapper import MAPPERS

        try:
            MAPPERS.select(policy, policy.mapper)
        except UsageError as error:
            if policy.mapper:
                raise
            raise UsageError(
                f"Mapping by {excerpt(str(policy.map_by))} is not known. {error.message}",
                error.remedy,
            ) from None
    return policy, file


def _with_hydras_binding(options: PlacementOptions, defaults: str) -> PlacementOptions:
    """To Hydra, -map-by only orders the CPUs that -bind-to binds to."""
    binding, mapping = options.bind_to or "none", options.map_by
    only_hydras = binding.lower().partition(":")[0] in ("user", "rr", "machine")
    plain = is_hydras(binding) and is_hydras(mapping or "none") and not options.cpus_per_rank
    if defaults == "hydra" and plain:
        options = options.replace(map_by=None)
    elif only_hydras:
        mapping = None
    else:
        return options
    pinning = hydra_pinning(binding, mapping, f"-bind-to {excerpt(binding)}")
    return options.replace(bind_to=None, pinning=pinning or options.pinning)


def _refuse_second_binding(pinning: Pinning, given: Collection[str]) -> None:
    if _BINDING_FIELDS & {*given}:
        raise UsageError(
            f"{pinning.source} and another option both say which CPUs a rank gets.",
            "Keep one of them.",
        )


def _apply_shorthands(options: PlacementOptions, choices: _Choices, openmpi: bool) -> None:
    if options.per_node is not None:
        # Scripts for Open MPI 4 often add --map-by slot, which says nothing against it.
        if choices.values.get("map_by") == "slot" and not openmpi:
            del choices.values["map_by"], choices.values["per_object"]
        _parse_per_node(str(options.per_node), choices)
    if options.cpu_list is not None:
        listed = options.cpu_list
        text = listed if isinstance(listed, str) else ",".join(map(str, listed))
        _parse_cpu_list(text, "--cpu-list", choices)
    if options.rankfile is not None:
        choices.map_by("rankfile", "--rankfile")
        choices.set("file", os.fspath(options.rankfile), "--rankfile")
    if options.cpus_per_rank is not None:
        source = f"--cpus-per-rank {options.cpus_per_rank}"
        choices.set("cpus_per_rank", _count(str(options.cpus_per_rank), source), source)
    if options.use_hwthreads:
        choices.set("thread_cpus", True, "--use-hwthread-cpus")
    if options.oversubscribe is not None:
        flag = "--oversubscribe" if options.oversubscribe else "--nooversubscribe"
        choices.set("oversubscribe", bool(options.oversubscribe), flag)


def _platform_defaults(environ: Mapping[str, str], given: Collection[str]) -> dict[str, Any]:
    """What Open MPI's variables say about the things that no option speaks of."""
    choices = _Choices()
    for name in MAPPING_VARIABLES:
        if environ.get(name):
            _parse_mapping(environ[name], f"{name}={excerpt(environ[name])}", choices)
            break
    if "map_by" in given:
        choices.values = {k: v for k, v in choices.values.items() if k == "oversubscribe"}
    for name in BINDING_VARIABLES:
        if environ.get(name) and not {*_BINDING_FIELDS, "pinning"} & {*given}:
            _parse_binding(environ[name], f"{name}={excerpt(environ[name])}", choices)
            break
    if environ.get(OVERSUBSCRIBE_VARIABLE, "").lower() in ("1", "true", "t", "yes", "y", "enabled"):
        choices.values["oversubscribe"] = True
    return choices.values


def _parse_mapping(text: str, source: str, choices: _Choices) -> None:
    first, *qualifiers = (part.strip() for part in text.split(":"))
    if first.lower().startswith("pe-list="):
        qualifiers.insert(0, first)
    elif first:
        word = _mapping_word(first, source)
        per_object = None
        if word == "ppr":
            if len(qualifiers) < 2:
                raise UsageError(
                    f"{source} lacks a count or an object.", "Write it like ppr:2:package."
                )
            per_object = _count(qualifiers.pop(0), source)
            word = _word(qualifiers.pop(0), ("node", *_LEVEL_WORDS), source)
        choices.map_by(word, source, per_object)
    elif not qualifiers:
        raise UsageError("--map-by is empty.", "Give it a policy, such as slot or package.")
    for qualifier in qualifiers:
        # Open MPI 4 put commas between qualifiers, but lists and file names have their own.
        whole = qualifier.lower().startswith(("pe-", "f"))
        for each in [qualifier] if whole else qualifier.split(","):
            _parse_map_qualifier(each, source, choices)


def _mapping_word(text: str, source: str) -> str:
    word = text.lower()
    ours = any(known.startswith(word) for known in _MAP_WORDS)
    if ours or not word.replace("-", "_").isidentifier():
        return _word(text, _MAP_WORDS, source)
    return word  # Another package's mapper may know it.


def _parse_map_qualifier(text: str, source: str, choices: _Choices) -> None:
    name, equals, value = text.partition("=")
    if name.isdigit():
        raise UsageError(
            f"In {source}, Hydra's count of objects is not known.",
            f"To give each rank {name} cores, write --cpus-per-rank {name} in its place.",
        )
    if not equals:
        choices.set(*_MAP_SWITCHES[_word(name, _MAP_SWITCHES, source, ", PE=n, FILE=f")], source)
        return
    name = _word(name, ("pe", "pe-list", "file"), source)
    if name == "pe":
        choices.set("cpus_per_rank", _count(value, source), source)
    elif name == "file":
        choices.set("file", value, source)
    else:
        _parse_cpu_list(value, source, choices)


def _parse_cpu_list(text: str, source: str, choices: _Choices) -> None:
    cpus = expand_numbers(text, MAX_LISTED_CPUS)
    if not cpus or len(set(cpus)) < len(cpus):
        raise UsageError(f"{source} must name each CPU once.", "Write them like 0-3,7.")
    choices.map_by("pe-list", source)
    choices.set("cpu_list", cpus, source)


def _parse_per_node(text: str, choices: _Choices) -> None:
    source = f"-N {excerpt(text)}"
    other = choices.values.get("map_by")
    if other in ("node", *LEVELS) and not choices.values["per_object"]:
        raise UsageError(
            f"--map-by {other!r} and {source} are two ways to place ranks.",
            "To number the ranks round the nodes, write --rank-by node in place of --map-by node."
            if other == "node"
            else f"Write --map-by ppr:N:{other} in place of both, for N ranks on each {other}.",
        )
    if text.lower() in ("auto", "cpu", "gpu", "xpu"):
        choices.map_by("node", source)
        choices.set("per_device", text.lower().replace("xpu", "gpu"), source)
    else:
        choices.map_by("node", source, _count(text, "the count of ranks for each node"))


def _parse_binding(text: str, source: str, choices: _Choices) -> None:
    first, *rest = (part.strip() for part in text.replace(",", ":").split(":"))
    if first.lower() == "cpu-list":  # Open MPI 4's way to say ORDERED.
        choices.set("ordered", True, source)
        rest = [each for each in rest if each.lower() != "ordered"]
        level = "core"
    else:
        level = _word(first, ("none", *_LEVEL_WORDS), source)
    choices.set("bind_to", level, source)
    for qualifier in rest:
        if qualifier[:1].isdigit():
            _bind_to_several(level, _count(qualifier, source), source, choices)
            continue
        word = _word(qualifier, (*_BIND_SWITCHES, "if-supported"), source)
        if word in _BIND_SWITCHES:
            choices.set("overload", _BIND_SWITCHES[word], source)


def _bind_to_several(level: str, count: int, source: str, choices: _Choices) -> None:
    """Hydra's core:4."""
    if count == 1:
        return
    if level not in ("core", "hwthread"):
        raise UsageError(
            f"{source} asks for several objects a rank, which only core and hwthread can give.",
            "Say how many cores each rank gets, with --cpus-per-rank.",
        )
    choices.set("cpus_per_rank", count, source)
    choices.set("thread_cpus", level == "hwthread", source)


def _parse_ranking(text: str, source: str, choices: _Choices) -> None:
    first, colon, qualifier = text.partition(":")
    word = _word(first, ("slot", "node", "fill", "span", *_LEVEL_WORDS), source)
    if word in LEVELS:
        choices.set("rank_level", word, source)
        word = _word(qualifier, ("fill", "span"), source) if colon else "round"
    elif colon:
        raise UsageError(
            f"In {source}, only a level takes a qualifier.", "Write it like package:span."
        )
    choices.set("rank_by", word, source)


def _check_qualifiers(policy: Policy, file: str | None) -> None:
    if policy.map_by == "rankfile" and not file:
        raise UsageError("Mapping by rankfile needs a file.", "Name it with --rankfile FILE.")
    if file is not None and policy.map_by not in ("rankfile", "seq"):
        raise UsageError("FILE= belongs to mapping by seq or rankfile.", "Leave it out.")
    if policy.map_by == "pe-list" and not policy.cpu_list:
        raise UsageError("PE-LIST lacks its CPUs.", "Write it like PE-LIST=0-3,7.")
    if policy.ordered and policy.map_by != "pe-list":
        raise UsageError("ORDERED needs a list of CPUs.", "Give one with --cpu-list.")


def _word(text: str, words: Collection[str], source: str, more: str = "") -> str:
    """The word that a text spells, in any case, or is the start of."""
    typed = text.strip().lower()
    matches: Sequence[str] = [word for word in words if typed and word.startswith(typed)]
    if typed in words:
        matches = [typed]
    if len(matches) == 1:
        return "package" if matches[0] == "socket" else matches[0]
    if matches:
        raise UsageError(
            f"In {source}, {excerpt(text)} could be {' or '.join(matches)}.", "Write it out."
        )
    raise UsageError(
        f"In {source}, {excerpt(text)} is not known.", f"Use one of {', '.join(words)}{more}."
    )


def _count(text: str, source: str) -> int:
    count = natural(text.strip())
    if not count or count > MAX_RANKS:
        raise UsageError(
            f"In {source}, {excerpt(text)} is not a count.",
            f"Use a whole number from 1 to {MAX_RANKS:,}.",
        )
    return count
