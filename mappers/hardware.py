"""Inside one node: which object each rank is placed on, and which CPUs it is bound to.

Sets of hardware threads are bit masks here, in logical order, so "the first free CPU" is the
lowest bit. Nodes that are alike share one `Hardware`, which works out each answer once: that is
what makes the cost of a map follow its nodes and not its ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from pyrun.mappers.rules import Rules
from pyrun.protocol.errors import LimitError, MappingError
from pyrun.protocol.hostlist import expand_numbers, fold_numbers
from pyrun.protocol.placement import RankEntry
from pyrun.protocol.topology import LEVELS, Topology

MAX_PLACED_PER_NODE = 1 << 16

# A rank's home and its binding (0 if it has none).
Placed = tuple[int, int]
# How many ranks each app so far has put on a node.
History = tuple[int, ...]


class Masks:
    """A topology's objects as masks."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._os_indexes = [cpu for (cpu,) in topology.hwthread]
        self._bits = {cpu: 1 << position for position, cpu in enumerate(self._os_indexes)}
        self.whole = (1 << len(self._os_indexes)) - 1
        self.levels = {level: list(map(self.of, topology.objects(level))) for level in LEVELS}
        self._owners: dict[str, list[int]] = {}

    def of(self, cpus: Iterable[int]) -> int:
        return sum(self._bits.get(cpu, 0) for cpu in set(cpus))

    def cpus(self, mask: int) -> list[int]:
        """The OS indexes in a mask, sorted."""
        return sorted(self._os_indexes[position] for position in _positions(mask))

    def first(self, level: str, mask: int) -> int:
        """The object of a level that holds a mask's first thread, or 0."""
        if level not in self._owners:
            owners = self._owners[level] = [0] * len(self._os_indexes)
            for each in reversed(self.levels[level]):
                for position in _positions(each):
                    owners[position] = each
        return self._owners[level][(mask & -mask).bit_length() - 1] if mask else 0

    def count(self, level: str, mask: int) -> int:
        return sum(1 for each in self.levels[level] if each & mask)

    def untouched(self, level: str, used: int) -> int:
        """All the objects of a level that have no thread in `used`."""
        return union(each for each in self.levels[level] if not each & used)


masks_of = lru_cache(maxsize=64)(Masks)


def _positions(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


class Hardware:
    """The rules applied to one kind of node. `name` is the first such node, for messages."""

    def __init__(self, name: str, masks: Masks, rules: Rules, used_cpus: Sequence[int]) -> None:
        self.name = name
        self.masks = masks
        self.rules = rules
        for level in (rules.home, rules.bind, rules.rank_level):
            if level in LEVELS and not masks.levels[level]:
                raise MappingError(
                    f"{name} has no {level}.",
                    f"Use one of its levels: {', '.join(filter(masks.levels.get, LEVELS))}.",
                )
        self.homes = masks.levels[rules.home] if rules.home else [masks.whole]
        self.cpu_count = len(masks.levels[rules.cpu])
        self._used = masks.of(used_cpus)
        self.available = masks.untouched(rules.cpu, self._used)
        if rules.bind in LEVELS and rules.width == 1:
            # A rank may run on all of the object it is bound to, so another job must have none.
            self.available &= masks.untouched(rules.bind, self._used)
        # Beside other bound jobs even a default binding waits for its CPUs, rather than give way.
        self._limited = bool(rules.bind and (rules.demanded or self._used))
        self._rounds: dict[History, tuple[int, ...] | None] = {}

    def rounds(self, history: History) -> tuple[int, ...] | None:
        """How many more ranks can be bound in each round over the homes; None is no limit."""
        if history not in self._rounds:
            self._rounds[history] = self._count_rounds(history)
        return self._rounds[history]

    def place(self, history: History) -> list[list[Placed]]:
        """Each app's ranks in the order of placing."""
        if sum(history) > MAX_PLACED_PER_NODE:
            raise LimitError(
                f"{self.name} would get {sum(history):,} ranks, and at most "
                f"{MAX_PLACED_PER_NODE:,} can be placed on a node's hardware.",
                "Use --map-by slot --bind-to none, or more hosts.",
            )
        if self.rules.bind == "listed":
            return self._place_on_list(history)
        bound = self.rules.bind and (self._limited or sum(history) <= self.cpu_count)
        walk = _Walk(self, bool(bound), self.rules.policy.overload or not self._limited)
        return [list(islice(walk.ranks(), count)) for count in history]

    def _count_rounds(self, history: History) -> tuple[int, ...] | None:
        policy = self.rules.policy
        if self.rules.map_by == "pe-list":
            if self._used & union(self._listed()):
                return ()
            return None if policy.overload else (len(policy.cpu_list) - sum(history),)
        if not self._limited or self.rules.bind == "listed":
            return None
        walk = _Walk(self, bound=True, overload=False)
        if policy.overload:
            return None if next(walk.ranks(), None) else ()
        for count in history:
            list(islice(walk.ranks(), count))
        return tuple(len(list(each)) for each in walk.rounds())

    def _listed(self) -> list[int]:
        return self._logical(self.rules.policy.cpu_list, None, "The CPU list")

    def _place_on_list(self, history: History) -> list[list[Placed]]:
        cpus = self._listed()
        if not self.rules.policy.ordered:
            cpus = [union(cpus)]
            if self.masks.count("package", cpus[0]) > 1:
                raise MappingError(
                    f"The CPU list {fold_numbers(self.rules.policy.cpu_list)} reaches into "
                    f"several packages of {self.name}, and each rank would be bound to all of it.",
                    "Give each rank one of them with --map-by :ORDERED, or use a rank file.",
                )
        ranks = ((self.masks.whole, cpus[turn % len(cpus)]) for turn in range(sum(history)))
        return [list(islice(ranks, count)) for count in history]

    def pin(self, name: str, entries: Sequence[RankEntry]) -> list[int]:
        """The bindings of a node's lines of a rank file."""
        masks: list[int] = []
        taken = 0
        for entry in entries:
            mask = union(
                cpu
                for package, text in entry.cpus
                for cpu in self._logical(
                    None if text == "*" else expand_numbers(text), package, entry.where, name
                )
            )
            if mask & self._used:
                raise MappingError(
                    f"{entry.where} names CPUs of {name} that another job is bound to.",
                    "Wait for that job to end.",
                )
            if mask & taken and not self.rules.policy.overload:
                other = next(e for e, theirs in zip(entries, masks, strict=False) if theirs & mask)
                raise MappingError(
                    f"{other.where} and {entry.where} give two ranks the same CPU of {name}.",
                    "Change one, or allow it with --bind-to core:overload-allowed.",
                )
            masks.append(mask)
            taken |= mask
        return masks

    def _logical(
        self, indexes: Sequence[int] | None, package: int | None, who: str, name: str = ""
    ) -> list[int]:
        """CPUs by their logical indexes, in the node or in a package. None is all of them."""
        cpus, place = self.masks.levels[self.rules.cpu], name or self.name
        if package is not None:
            packages = self.masks.levels["package"] or [self.masks.whole]
            if package >= len(packages):
                raise MappingError(
                    f"{who} names package {package}, but {place} has {len(packages)}.",
                    "Packages are numbered from 0.",
                )
            cpus = [cpu for cpu in cpus if cpu & packages[package]]
            place = f"package {package} of {place}"
        if indexes is not None and max(indexes) >= len(cpus):
            raise MappingError(
                f"{who} names {self.rules.cpu} {max(indexes)}, but {place} has {len(cpus)}.",
                "The numbers are logical, from 0, within the CPUs that pyrun is allowed to use.",
            )
        return cpus if indexes is None else [cpus[index] for index in indexes]


class _Walk:
    """Places ranks on one node, one after the other, and keeps its list of free CPUs."""

    def __init__(self, hardware: Hardware, bound: bool, overload: bool) -> None:
        self._hardware = hardware
        self._masks = hardware.masks
        self._rules = hardware.rules
        self._bound = bound
        self._overload = overload
        self._free = hardware.available

    def ranks(self) -> Iterator[Placed]:
        """One app's ranks, from the first home on, for as long as they can be bound."""
        for each in self.rounds():
            yield from each

    def rounds(self) -> Iterator[Iterator[Placed]]:
        policy = self._rules.policy
        if self._rules.home and policy.per_object:
            yield self._pattern(policy.per_object)
            return
        while True:
            if not any(map(self._choose, self._hardware.homes)) and self._bound:
                if not self._overload or self._free == self._hardware.available:
                    return
                self._free = self._hardware.available
                continue
            yield self._round()

    def _round(self) -> Iterator[Placed]:
        for home in self._hardware.homes:
            placed = self._take(home)
            if placed:
                yield placed

    def _pattern(self, per_object: int) -> Iterator[Placed]:
        homes = self._hardware.homes
        if self._bound:  # Those that earlier apps have used up come last.
            homes = sorted(homes, key=lambda home: not self._choose(home))
        for home in homes:
            for _ in range(per_object):
                if self._overload and not self._choose(home):
                    self._free |= home & self._hardware.available
                placed = self._take(home)
                if not placed:
                    break
                yield placed

    def _take(self, home: int) -> Placed | None:
        if not self._bound:
            return home, 0
        cpus = self._choose(home)
        if not cpus:
            return None
        self._free &= ~cpus
        if self._overload and not self._free:
            self._free = self._hardware.available
        if self._rules.width > 1 or self._rules.bind is None:
            return home, cpus
        return home, self._masks.first(self._rules.bind, cpus)

    def _choose(self, home: int) -> int:
        """The CPUs that the next rank in this home would use up, or 0 if there are too few."""
        if self._rules.width == 1 or self._rules.home:
            return self._first_cpus(home)
        packages = self._masks.levels["package"] or [home]  # A rank never straddles two.
        return next(filter(None, map(self._first_cpus, packages)), 0)

    def _first_cpus(self, within: int) -> int:
        free, cpus = self._free & within, 0
        for _ in range(self._rules.width):
            cpu = self._masks.first(self._rules.cpu, free & ~cpus)
            if not cpu:
                return 0
            cpus |= cpu
        return cpus
