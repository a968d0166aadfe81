import ast

from hypothesis import given
from hypothesis import strategies as st

from pyrun.orted.wireup.pmi.process_mapping import process_mapping
from pyrun.protocol.jobmap import JobMap, Layout
from support.launches import map_of


def nodes_of(mapping):
    """Read it as the strictest library does: with no repeating."""
    blocks = ast.literal_eval(mapping.replace("(vector,", "[").removesuffix(")") + "]")
    return [first + i for first, nodes, width in blocks for i in range(nodes) for _ in range(width)]


def even_map(nodes, rounds, width):
    each = rounds * width
    sweeps = [(rounds, [0, nodes, width])]
    return JobMap(f"n[1-{nodes}]", [nodes * each], sweeps, [Layout(each)], [0, nodes])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60))
def test_every_rank_of_any_small_map_is_spelled_out(drawn):
    order = list(dict.fromkeys(drawn))
    nodes = [order.index(node) for node in drawn]
    assert nodes_of(process_mapping(map_of(nodes))) == nodes


def test_a_million_ranks_in_blocks_take_one_block():
    assert process_mapping(even_map(16384, 1, 64)) == "(vector,(0,16384,64))"


def test_a_million_ranks_in_turns_still_fit():
    assert process_mapping(even_map(16384, 64, 1)) == "(vector" + ",(0,16384,1)" * 64 + ")"


def test_a_map_that_does_not_fit_is_withheld_rather_than_cut():
    assert process_mapping(even_map(2, 8_000_000, 1)) is None
