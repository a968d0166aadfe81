import pytest

from pyrun.mappers.machine import read_topology
from pyrun.protocol.frames import pack, unpack
from pyrun.protocol.jobmap import Seat
from support.maps import dry_map
from support.needs import need_hwloc

UNEVEN = ",".join(f"n{index}:{1 + index * 7 % 5}" for index in range(30))


@pytest.mark.parametrize(
    "line",
    [
        f"-H {UNEVEN}",
        f"-H {UNEVEN} --map-by node --bind-to core",
        f"-H {UNEVEN} --map-by package:SPAN -n 20 app : -n 31",
        "-H b,a,a,c,b --map-by seq --bind-to core",
    ],
)
def test_every_way_to_ask_a_map_agrees_after_it_has_travelled(line):
    jobmap = unpack(pack(dry_map(line)))
    by_node = {seat.rank: (host, seat) for host in jobmap.hosts for seat in jobmap.on(host)}
    by_rank = {rank: (jobmap.host_of(rank), jobmap.seat(rank)) for rank in range(jobmap.size)}
    assert by_node == by_rank
    assert jobmap.hosts == list(dict.fromkeys(host for host, _ in by_rank.values()))
    for index, host in enumerate(jobmap.hosts):
        assert jobmap.index_of(host) == index
        assert jobmap.ranks_on(host) == sorted(jobmap.ranks_on(host))
        assert jobmap.count_on(host) == len(jobmap.ranks_on(host))


def test_a_node_without_ranks_has_nothing():
    jobmap = dry_map("-H a:2,b:2 -n 2")
    assert (jobmap.index_of("b"), jobmap.count_on("b"), jobmap.on("b")) == (None, 0, [])
    assert jobmap.cpus_taken("b") == jobmap.gpus_taken("b") == ()
    with pytest.raises(IndexError):
        jobmap.host_of(2)


@pytest.mark.parametrize("policy", ["core", "node", "package:SPAN"])
def test_the_size_of_a_map_does_not_follow_its_nodes(policy):
    line = f"-H n[0001-2048]:64 --map-by {policy} --bind-to core"
    jobmap = dry_map(line, topology="package:2 core:32 pu:1")
    assert len(pack(jobmap)) < 1000
    assert jobmap.on("n2048")[-1] == Seat(2048 * 64 - 1, 0, (63,))


def test_a_topology_says_how_close_two_sets_of_cpus_are():
    need_hwloc()
    topology = read_topology("package:2 [numa] l3:2 core:2 pu:2", {})
    assert unpack(pack(topology)) == topology
    pairs = [((0,), (1,)), ((0, 1), (2, 3)), ((0,), (4,)), ((0,), (8,))]
    assert [topology.common_level(*pair) for pair in pairs] == ["core", "l3cache", "numa", None]
    assert topology.overlapped("l3cache", (3, 4)) == [0, 1]
