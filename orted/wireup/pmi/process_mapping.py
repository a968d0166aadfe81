"""PMI_process_mapping: the text from which MPICH and Intel MPI learn which ranks share a node.

It is `(vector,(first node,node count,ranks on each),...)`, and has to fit in one line of PMI. Every
rank is spelled out, because Intel MPI misreads a pattern that is meant to repeat. A map too
irregular for that gets no text: the libraries then compare host names, which is slower but right.
"""

from collections.abc import Iterator

from pyrun.protocol.jobmap import JobMap

KEY = "PMI_process_mapping"
MAX_LENGTH = 960  # MPICH reads a line into 1,024 bytes, and the answer has other words too.

_Block = tuple[int, int, int]


def process_mapping(job_map: JobMap) -> str | None:
    text = "(vector"
    for node, nodes, width in _joined(_blocks(job_map)):
        text += f",({node},{nodes},{width})"
        if len(text) >= MAX_LENGTH:
            return None
    return text + ")"


def _blocks(job_map: JobMap) -> Iterator[_Block]:
    for rounds, legs in job_map.sweeps:
        blocks = list(zip(legs[::3], legs[1::3], legs[2::3], strict=True))
        if len(blocks) == 1 and blocks[0][1] == 1:
            yield blocks[0][0], 1, blocks[0][2] * rounds
            continue
        for _ in range(rounds):
            yield from blocks


def _joined(blocks: Iterator[_Block]) -> Iterator[_Block]:
    """Makes one block of two, where the second goes on as the first did."""
    node, nodes, width = next(blocks)
    for block in blocks:
        if block[0] == node + nodes and block[2] == width:
            nodes += block[1]
        elif block[0] == node and block[1] == nodes == 1:
            width += block[2]
        else:
            yield node, nodes, width
            node, nodes, width = block
    yield node, nodes, width
