"""Binding as Hydra, Intel MPI and PALS do it: by a rank's number on its node, after all are placed.

Unlike Open MPI's binding, it never decides where a rank goes. When the CPUs are used up, it starts
again at the first. tests/mappers/conformance has the rules, and those launchers' own answers.
"""

from collections.abc import Sequence
from itertools import cycle, islice, zip_longest
from math import gcd

from pyrun.mappers.hardware import MAX_PLACED_PER_NODE, Masks, union
from pyrun.protocol.errors import LimitError, MappingError
from pyrun.protocol.hostlist import expand_numbers, fold_numbers
from pyrun.protocol.placement import Pinning
from pyrun.protocol.topology import LEVELS


def pin(pinning: Pinning, masks: Masks, count: int, name: str, used: Sequence[int]) -> list[int]:
    """The masks of a node's ranks. `used` are the CPUs that other jobs are bound to."""
    if count > MAX_PLACED_PER_NODE:
        raise LimitError(
            f"{name} would get {count:,} ranks, and at most {MAX_PLACED_PER_NODE:,} can be bound.",
            f"Leave out {pinning.source}, or use more hosts.",
        )
    excluded, taken = masks.of(expand_numbers(pinning.excluded)), masks.of(used)
    alone = _Node(pinning, masks, name, excluded).bindings(count)
    if not union(alone) & taken:
        return alone
    if pinning.scheme != "listed" and masks.whole & ~(excluded | taken):
        beside = _Node(pinning, masks, name, excluded | taken).bindings(count)
        if union(beside).bit_count() == union(alone).bit_count() and not union(beside) & taken:
            return beside
    raise MappingError(
        f"{pinning.source} needs CPUs of {name} that another job is bound to.",
        "Wait for that job to end.",
    )


class _Node:
    def __init__(self, pinning: Pinning, masks: Masks, name: str, left_out: int) -> None:
        self._pinning, self._masks, self._name = pinning, masks, name
        self._left_out = left_out

    def bindings(self, count: int) -> list[int]:
        scheme = {"listed": self._listed, "stride": self._stride, "domains": self._domains}
        return list(islice(cycle(scheme[self._pinning.scheme](count)), count))

    def _objects(self, level: str) -> list[int]:
        """Those that are whole. "platform" is the hardware threads in the kernel's order."""
        masks = self._masks
        if level == "platform":
            every = sorted(masks.levels["hwthread"], key=masks.cpus)
        else:
            every = [masks.whole] if level == "node" else masks.levels[level]
        if not every:
            raise MappingError(
                f"{self._pinning.source} needs a {level}, and {self._name} has none.",
                f"Use one of its levels: {', '.join(filter(masks.levels.get, LEVELS))}.",
            )
        whole = [each for each in every if not each & self._left_out]
        if parts := whole or [part for each in every if (part := each & ~self._left_out)]:
            return parts
        raise MappingError(f"No CPU of {self._name} is left to bind to.", "Exclude fewer.")

    def _listed(self, count: int) -> list[int]:
        pinning, bindings = self._pinning, []
        for text in pinning.lists[:count]:
            cpus = expand_numbers(text)
            bindings.append(self._masks.of(cpus))
            if missing := sorted({*cpus} - {*self._masks.cpus(bindings[-1])}):
                raise MappingError(
                    f"{pinning.source} names CPU {fold_numbers(missing)}, but pyrun may use only "
                    f"{fold_numbers(self._masks.cpus(self._masks.whole))} on {self._name}.",
                    "List CPUs among these, by the kernel's numbers.",
                )
        return bindings + ([] if pinning.wraps else [self._masks.whole] * (count - len(bindings)))

    def _stride(self, count: int) -> list[int]:
        """Ranks go round the homes. Each takes the next `size` objects there."""
        pinning = self._pinning
        objects, size = self._objects(pinning.level), pinning.size
        self._check_size(len(objects))
        steps, step = self._objects(pinning.step_level or pinning.level), pinning.step or size
        homes = []
        for number in range(min(count, len(steps) // gcd(len(steps), step))):
            parts = _ring(steps, number * step, step)
            homes.append([*{each: 0 for part in parts for each in objects if each & part}])
        return [
            union(_ring(homes[rank % len(homes)] or objects, rank // len(homes) * size, size))
            for rank in range(count)
        ]

    def _domains(self, count: int) -> list[int]:
        """The node is cut into domains, and each rank gets one."""
        pinning = self._pinning
        cells, size = self._objects(pinning.level), pinning.size
        if pinning.level == "hwthread" and pinning.cores_if_enough:
            cores = self._objects("core")
            cells = cores if len(cores) >= count * size else cells
        self._check_size(len(cells))
        if not size:
            if count > len(cells):
                return self._objects("core")
            upper = ["core"] if pinning.order == "compact" else ["package", "numa", "core"]
            domains = list(map(union, self._shares(cells, count, upper)))
        else:
            packages = self._grouped(cells, "package")
            counts = _evenly(count, len(packages))
            fits = all(n * size <= len(each) for n, each in zip(counts, packages, strict=True))
            if pinning.order == "compact" or not fits:
                return [union(_ring(cells, rank * size, size)) for rank in range(count)]
            domains = []
            for ranks, package in zip(counts, packages, strict=True):
                whole = [union(_ring(package, n * size, size)) for n in range(len(package) // size)]
                domains += self._chosen(whole, ranks)
        if pinning.order == "scatter":
            rounds = zip_longest(*self._grouped(domains, "package"))
            domains = [domain for each in rounds for domain in each if domain]
        return domains

    def _chosen(self, domains: list[int], ranks: int) -> list[int]:
        """Those of one package's domains that its ranks get."""
        nodes = self._grouped(domains, "numa")
        shares = list(zip(nodes, _evenly(ranks, len(nodes)), strict=True))
        if any(n > len(node) for node, n in shares):
            return domains[:ranks]
        if self._pinning.order != "bunch":
            return [node[k * len(node) // n] for node, n in shares for k in range(n)]
        return (
            domains[:ranks] if ranks % len(nodes) else [d for node, n in shares for d in node[:n]]
        )

    def _shares(self, cells: list[int], count: int, levels: list[str]) -> list[list[int]]:
        """All the cells in `count` shares, which cross as few borders of these levels as can be."""
        if not count:
            return []
        groups = self._grouped(cells, levels[0]) if levels else [[cell] for cell in cells]
        if count <= len(groups):
            left = iter(groups)
            sizes = _evenly(len(groups), count)
            return [[cell for group in islice(left, size) for cell in group] for size in sizes]
        counts = _evenly(count, len(groups))[:: -1 if levels[0] == "core" else 1]
        if any(n > len(group) for n, group in zip(counts, groups, strict=True)):
            return self._shares(cells, count, levels[1:])
        pairs = zip(groups, counts, strict=True)
        return [share for group, n in pairs for share in self._shares(group, n, levels[1:])]

    def _grouped(self, cells: list[int], level: str) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for cell in cells:
            groups.setdefault(self._masks.first(level, cell), []).append(cell)
        return list(groups.values())

    def _check_size(self, available: int) -> None:
        pinning = self._pinning
        if pinning.size > available:
            unit = "hwthread" if pinning.level == "platform" else pinning.level
            raise MappingError(
                f"{pinning.source} gives each rank {pinning.size} {unit}s, but {self._name} has "
                f"{available}.",
                f"Give each rank at most {available}.",
            )


def _ring(items: list[int], first: int, count: int) -> list[int]:
    return [items[(first + n) % len(items)] for n in range(min(count, len(items)))]


def _evenly(total: int, parts: int) -> list[int]:
    """The first parts get what is left over."""
    return [total // parts + (part < total % parts) for part in range(parts)]
