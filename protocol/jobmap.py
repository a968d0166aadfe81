"""A job's map: the node, CPUs and GPUs of every rank, in a form whose size follows its regularity.

Two things are kept apart. `sweeps` say which ranks go to which node. `layouts` say what a node's
first, second... rank is bound to, once for all the nodes that are alike. A million ranks on even
nodes are one sweep and one layout, and nobody has to unfold more than the node they ask about.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from pyrun.protocol.hostlist import expand, expand_numbers
from pyrun.protocol.record import Record


class Seat(Record):
    rank: int
    app: int
    cpus: tuple[int, ...] | None = None  # OS indexes; None if it is not bound.
    gpus: tuple[int, ...] = ()  # Indexes into the node's visible devices.


class Layout(Record):
    """A node's ranks, by local rank. Each text is a folded list of numbers."""

    count: int
    cpus: tuple[str, ...] = ()  # Empty if they are not bound.
    gpus: tuple[str, ...] = ()
    taken: str = ""  # The hardware threads that they use up.
    shared_gpus: str = ""  # Held by all of them together, if none has any to itself.


# How many rounds, and the legs of each round, three numbers a leg: from this node on, so many
# nodes each get so many ranks in a row. Ranks count up through the legs, rounds and sweeps.
Sweep = tuple[int, list[int]]

# A leg with its place worked out: first rank, first node, nodes, width, rounds, ranks a round.
_Leg = tuple[int, int, int, int, int, int]

_FEW_LEGS = 16


class JobMap(Record):
    names: str  # `hosts`, folded.
    app_sizes: list[int]  # App 0 has the first ranks, app 1 the next...
    sweeps: list[Sweep]
    layouts: list[Layout]
    layout_runs: list[int]  # Pairs: a layout's index, and how many nodes in a row have it.

    @property
    def size(self) -> int:
        return self._app_ends[-1]

    @cached_property
    def hosts(self) -> list[str]:
        """The nodes that have ranks, in the order of their first rank."""
        return expand(self.names)

    def index_of(self, host: str) -> int | None:
        return self._indexes.get(host)

    def layout_of(self, host: str) -> Layout:
        index = self.index_of(host)
        if index is None:
            return Layout(0)
        return self.layouts[self.layout_runs[2 * bisect_right(self._run_ends, index)]]

    def count_on(self, host: str) -> int:
        return self.layout_of(host).count

    def ranks_on(self, host: str) -> list[int]:
        """A node's ranks, ascending."""
        index = self.index_of(host)
        ranks: list[int] = []
        if index is not None:
            for first, node, _, width, rounds, stride in self._legs_over(index):
                start = first + (index - node) * width
                for each in range(start, start + rounds * stride, stride):
                    ranks += range(each, each + width)
        return ranks

    def on(self, host: str) -> list[Seat]:
        """A node's seats; the index is the local rank."""
        layout = self.layout_of(host)
        return [self._seat(rank, layout, local) for local, rank in enumerate(self.ranks_on(host))]

    def host_of(self, rank: int) -> str:
        if not 0 <= rank < self.size:
            raise IndexError(f"a job of {self.size} ranks has no rank {rank}")
        first, *_, stride = self._leg_at(rank)
        sweep_start = self._sweep_starts[bisect_right(self._sweep_starts, first) - 1]
        in_first_round = sweep_start + (rank - sweep_start) % stride
        first, node, _, width, _, _ = self._leg_at(in_first_round)
        return self.hosts[node + (in_first_round - first) // width]

    def seat(self, rank: int) -> Seat:
        host = self.host_of(rank)
        layout = self.layout_of(host)
        local = bisect_left(self.ranks_on(host), rank) if layout.cpus or layout.gpus else 0
        return self._seat(rank, layout, local)

    def app_of(self, rank: int) -> int:
        return bisect_right(self._app_ends, rank)

    def cpus_taken(self, host: str) -> tuple[int, ...]:
        """The OS indexes that this job uses up on a node: a later job's `used_cpus`."""
        return tuple(expand_numbers(self.layout_of(host).taken))

    def gpus_taken(self, host: str) -> tuple[int, ...]:
        layout = self.layout_of(host)
        return tuple(sorted(expand_numbers(layout.shared_gpus or ",".join(layout.gpus))))

    def _seat(self, rank: int, layout: Layout, local: int) -> Seat:
        cpus = tuple(expand_numbers(layout.cpus[local])) if layout.cpus else None
        gpus = tuple(expand_numbers(layout.gpus[local])) if layout.gpus else ()
        return Seat(rank, self.app_of(rank), cpus, gpus)

    def _leg_at(self, rank: int) -> _Leg:
        """The last leg that starts at or before a rank."""
        return self._legs[bisect_left(self._legs, (rank + 1,)) - 1]

    def _legs_over(self, index: int) -> list[_Leg]:
        if len(self._legs) <= _FEW_LEGS:
            return [leg for leg in self._legs if leg[1] <= index < leg[1] + leg[2]]
        return self._legs_by_node[index]

    @cached_property
    def _legs_by_node(self) -> list[list[_Leg]]:
        table: list[list[_Leg]] = [[] for _ in self.hosts]
        for leg in self._legs:
            for legs in table[leg[1] : leg[1] + leg[2]]:
                legs.append(leg)
        return table

    @cached_property
    def _legs(self) -> list[_Leg]:
        legs = []
        for rank, (rounds, numbers) in zip(self._sweep_starts, self.sweeps, strict=False):
            stride = _round_size(numbers)
            for node, nodes, width in _triples(numbers):
                legs.append((rank, node, nodes, width, rounds, stride))
                rank += nodes * width
        return legs

    @cached_property
    def _sweep_starts(self) -> list[int]:
        return [0, *accumulate(rounds * _round_size(legs) for rounds, legs in self.sweeps)]

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {host: index for index, host in enumerate(self.hosts)}

    @cached_property
    def _app_ends(self) -> list[int]:
        return list(accumulate(self.app_sizes))

    @cached_property
    def _run_ends(self) -> list[int]:
        return list(accumulate(self.layout_runs[1::2]))


def _triples(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    return zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)


def _round_size(legs: list[int]) -> int:
    return sum(nodes * width for _, nodes, width in _triples(legs))
