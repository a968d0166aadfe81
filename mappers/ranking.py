"""Ranking: which number each placed rank gets. It moves none.

Every policy goes round the nodes, and each node takes some ranks in a row in each round. So a
node's part is its own order and its `Turns`, and `sweeps` weaves the nodes' turns together.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pyrun.mappers.hardware import Placed
from pyrun.protocol.jobmap import Sweep

# Pairs: so many ranks in a row, for so many rounds.
Turns = tuple[tuple[int, int], ...]


def plain_turns(rank_by: str, count: int) -> Turns:
    """For all policies but span."""
    return ((1, count),) if rank_by == "node" else ((count, 1),)


def order_by_objects(
    rank_by: str, placed: Sequence[Placed], objects: Sequence[int]
) -> tuple[list[Placed], Turns]:
    """A node's ranks in the order of their numbers. Each counts for the objects over its home."""
    ranked = [False] * len(placed)

    def waiting(mask: int) -> Iterator[Placed]:
        for index, each in enumerate(placed):
            if each[0] & mask and not ranked[index]:
                ranked[index] = True
                yield each

    queues = list(map(waiting, objects))
    rounds = []
    if rank_by == "fill":
        rounds.append([each for queue in queues for each in queue])
    while taken := [each for queue in queues if (each := next(queue, None))]:
        rounds.append(taken)
    rounds.append(list(waiting(-1)))  # A level need not cover the whole node.
    order = [each for taken in rounds for each in taken]
    if rank_by != "span":
        return order, plain_turns(rank_by, len(order))
    widths = groupby(len(taken) for taken in rounds if taken)
    return order, tuple((width, len(list(same))) for width, same in widths)


def sweeps(turns_by_node: Sequence[Turns]) -> list[Sweep]:
    """One app's sweeps, from the turns of each node of the map; empty where it has no ranks."""
    stretches = []  # First node, nodes, and the turns that they have left, last first.
    first = 0
    for turns, alike in groupby(turns_by_node):
        nodes = len(list(alike))
        stretches.append((first, nodes, list(reversed(turns))))
        first += nodes
    result: list[Sweep] = []
    while stretches := [stretch for stretch in stretches if stretch[2]]:
        rounds = min(left[-1][1] for _, _, left in stretches)
        legs: list[int] = []
        for first, nodes, left in stretches:
            width, repeats = left.pop()
            if repeats > rounds:
                left.append((width, repeats - rounds))
            _add_leg(legs, first, nodes, width)
        result.append((rounds, legs))
    return result


def sweep_of_order(node_of_each_rank: Sequence[int]) -> Sweep:
    """For ranks whose order was given one by one."""
    legs: list[int] = []
    for node, same in groupby(node_of_each_rank):
        _add_leg(legs, node, 1, len(list(same)))
    return 1, legs


def _add_leg(legs: list[int], first: int, nodes: int, width: int) -> None:
    if legs and legs[-3] + legs[-2] == first and legs[-1] == width:
        legs[-2] += nodes
    else:
        legs += first, nodes, width
