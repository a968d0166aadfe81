"""--numa-binding on two sockets, each with two NUMA nodes of four cores and two L3 caches."""

import pytest

from pyrun.orted.node.torchrun import bind_near
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.topology import Topology


def groups(cores):
    """Core N has the hardware threads N and N + 16."""
    starts = range(0, 16, cores)
    return tuple((*range(at, at + cores), *range(at + 16, at + 16 + cores)) for at in starts)


MACHINE = Topology(groups(8), groups(4), groups(2), groups(1), groups(1), groups(1), ())
NEAR = [MACHINE.numa[3]] * 3 + [MACHINE.numa[0]]


@pytest.mark.parametrize(
    ("mode", "near", "allowed", "cpus"),
    [
        ("node", NEAR, range(32), ["12-15,28-31"] * 3 + ["0-3,16-19"]),
        ("socket", NEAR, range(16), ["8-15"] * 3 + ["0-7"]),
        ("exclusive", NEAR, range(32), ["12-13,28-29", "14,30", "15,31", "0-3,16-19"]),
        ("exclusive", NEAR[:3], [12, 13], ["12", "13", "12"]),
        ("core-complex", NEAR, range(16), ["12-13", "14-15", "12-13", "0-1"]),
        ("node", [(), ()], range(16), ["0-3", "8-11"]),
        ("node", NEAR[:1], [1, 2], ["1-2"]),
    ],
)
def test_ranks_are_bound_near_their_gpus(mode, near, allowed, cpus):
    assert list(map(fold_numbers, bind_near(mode, MACHINE, near, allowed))) == cpus
