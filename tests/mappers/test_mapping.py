"""Mapping onto the nodes of a universe, which differ and which other jobs use."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.mappers.engine import map_on
from pyrun.mappers.machine import read_topology
from pyrun.mappers.mapping import map_job, simple_placement, universe_hosts, without_hosts
from pyrun.protocol.errors import MappingError
from pyrun.protocol.frames import pack, unpack
from pyrun.protocol.placement import Host, NodeOffer
from pyrun.protocol.topology import Gpu
from support.maps import cpus, dry_map, hosts, placement, seats
from support.needs import need_hwloc

need_hwloc()
SMALL = read_topology("package:1 core:2 pu:1", {})
LARGE = read_topology("package:2 core:2 pu:1", {}).replace(gpus=(Gpu("0"), Gpu("1")))


def node(name, topology=LARGE, **fields):
    return NodeOffer(name, len(topology.core), len(topology.hwthread), topology=topology, **fields)


def test_nodes_may_differ():
    jobmap = map_job(placement("--map-by ppr:1:package"), [node("a", SMALL), node("b")])
    assert (hosts(jobmap), cpus(jobmap)) == ("a b b", [[0, 1], [0, 1], [2, 3]])


def test_a_job_takes_what_is_free_and_keeps_its_size():
    nodes = [node("a", slots=4, used_slots=3), node("b", slots=4)]
    assert hosts(map_job(placement("-n 3"), nodes)) == "a b b"
    with pytest.raises(MappingError, match=r"8 ranks .* 5 slots left"):
        map_job(placement(""), nodes)


def test_a_busy_node_does_not_bend_a_pattern():
    nodes = [node("a", slots=4, used_slots=3), node("b", slots=4), node("c", slots=4)]
    assert hosts(map_job(placement("-N 2 -n 4"), nodes)) == "b b c c"
    assert hosts(map_job(placement("--nnodes 2 -n 2"), nodes)) == "b c"


def test_bound_jobs_never_share_a_cpu():
    first = map_job(placement("-n 1 --bind-to package"), [node("a")])
    assert first.cpus_taken("a") == (0, 1)
    busy = [node("a", slots=4, used_slots=1, used_cpus=(1,))]
    assert cpus(map_job(placement("-n 2 --bind-to core"), busy)) == [[0], [2]]
    assert cpus(map_job(placement("-n 2 --map-by package"), busy)) == [[2, 3], [2, 3]]
    for line in ("-n 3 --map-by package", "-n 1 --cpu-list 1"):
        with pytest.raises(MappingError):
            map_job(placement(line), busy)


def test_jobs_never_share_a_gpu():
    jobmap = map_job(placement("-n 2 --gpus-per-rank 1"), [node("a", used_gpus=(0,)), node("b")])
    assert [seat.gpus for seat in seats(jobmap)] == [(1,), (0,)]
    assert (jobmap.gpus_taken("a"), jobmap.gpus_taken("b")) == ((1,), (0,))


@pytest.mark.parametrize("line", ["-n 2", "-N 2 -n 2", "--nnodes 1"])
def test_gpus_for_a_node_are_booked_where_enough_are_free(line):
    nodes = [node("a", used_gpus=(0,)), node("b")]
    jobmap = map_job(placement(f"--gpus-per-node 2 {line}"), nodes)
    assert (hosts(jobmap), jobmap.gpus_taken("b")) == ("b b", (0, 1))
    jobmap = map_job(placement("--gpus-per-node 1 -N 2 -n 2"), nodes)
    assert [seat.gpus for seat in jobmap.on("a")] == [(1,), (1,)]


def test_a_universes_slots_limit_a_job_that_names_its_hosts():
    nodes = [node("a", slots=2), node("b", slots=2)]
    assert hosts(map_job(placement("-H b,a"), nodes)) == "b a"
    with pytest.raises(MappingError, match=r"3 ranks .* 2 slots"):
        map_job(placement("-H a -n 3"), nodes)
    with pytest.raises(MappingError, match="names c, but the universe has only a,b"):
        map_job(placement("-H a,c"), nodes)


def test_a_spawned_job_takes_free_slots_and_then_oversubscribes():
    nodes = [node("a", slots=2, used_slots=2), node("b", slots=2, used_slots=1)]
    assert hosts(map_job(simple_placement([1, 2]), nodes)) == "b b a"
    assert hosts(map_job(simple_placement([2], ["a"]), nodes)) == "a a"


def test_a_restart_moves_to_the_spare_host():
    request = placement("-H a:2,b:2,spare:2 -n 4")
    assert (
        hosts(map_job(without_hosts(request, ["a"]), [node("b"), node("spare")]))
        == "b b spare spare"
    )
    with pytest.raises(MappingError, match="None of the hosts"):
        without_hosts(request, ["a", "b", "spare"])


def test_each_host_that_an_app_names_gets_one_daemon():
    request = unpack(pack(placement("-H a:1,kim@b:1 app : -H a:2")))
    assert universe_hosts(request) == [Host("a", 3), Host("b", 1, "kim")]


def test_millions_of_unbound_ranks_cost_no_more_than_a_few():
    jobmap = dry_map("-H a,b -n 16000000 --map-by node")
    assert (jobmap.count_on("a"), jobmap.host_of(15_999_999)) == (8_000_000, "b")


offers = st.tuples(
    st.none() | st.integers(0, 4), st.integers(0, 4), st.sets(st.integers(0, 3)).map(tuple)
)
FLAGS = ["", "--oversubscribe", "--bind-to core", "--map-by package:PE=2", "--gpus-per-rank 1"]
FLAGS += ["--gpus-per-node 1"]


@settings(max_examples=200)
@given(st.lists(offers, min_size=1, max_size=20), st.integers(0, 5), st.sampled_from(FLAGS))
def test_the_short_cuts_give_what_the_full_rules_do(loads, count, flags):
    nodes = [
        node(f"n{index}", slots=slots, used_slots=used, used_cpus=used_cpus if used else ())
        for index, (slots, used, used_cpus) in enumerate(loads)
    ]
    request = placement(f"{flags} -n {count}" if count else flags)

    def outcome(function):
        try:
            return function(request, nodes)
        except MappingError as error:
            return error.message

    assert outcome(map_job) == outcome(map_on)
