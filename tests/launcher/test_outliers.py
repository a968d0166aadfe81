"""Who stands out, and how ranks fold, in jobs that are too large to run in a test."""

import random

from pyrun.launcher.display.outliers import crowding_warnings, find_outliers, fold_alike
from pyrun.launcher.display.summary import Usage, show_summary
from pyrun.protocol.report import JobResult, NodeExits
from pyrun.protocol.usage import Crowding, NodeFigures, Point, RankFigures, Times

MIB = 1 << 20
PERIOD = 0.1


def rank(number, working, in_mpi=0.0, no_cpu=0.0, asleep=0.0, memory=100 * MIB):
    times = Times(working, in_mpi, no_cpu, asleep)
    return RankFigures(number, working + in_mpi, 0, memory, times, PERIOD * bool(in_mpi))


def outliers(ranks):
    found = find_outliers(ranks, {each.rank: "a" for each in ranks})
    return {each.kind: each.ranks for each in found}


def test_the_chance_of_sampling_names_none_of_many_equal_ranks():
    chance, samples = random.Random(1), 100
    waits = (PERIOD * sum(chance.random() < 0.5 for _ in range(samples)) for _ in range(1000))
    ranks = [rank(number, samples * PERIOD - wait, wait) for number, wait in enumerate(waits)]
    assert outliers(ranks) == {}


def test_each_way_to_stand_out_is_told_from_the_others():
    ranks = [rank(number, 40, 60) for number in range(64)]
    ranks[3] = rank(3, 99, 1, memory=900 * MIB)
    ranks[5] = rank(5, 40, 1, asleep=59)
    ranks[7] = rank(7, 40, 1, no_cpu=59)
    ranks[9] = rank(9, 1, 99)
    expected = {"work": [3], "sleep": [5], "no_cpu": [7], "idle": [9], "memory": [3]}
    assert outliers(ranks) == expected


def test_sleep_is_no_sign_where_it_is_how_ranks_wait():
    ranks = [rank(0, 5, asleep=5), rank(1, 5, asleep=5), rank(2, 4.5, asleep=45)]
    assert outliers(ranks) == {}


def test_ranks_that_all_differ_still_fit_one_screen(capfd):
    ranks = [rank(n, 1 + n * 7 % 512, 512 - n * 7 % 512, memory=n * MIB) for n in range(4096)]
    groups = fold_alike(ranks, find_outliers(ranks, dict.fromkeys(range(4096), "a")))
    assert sorted(each.rank for group in groups for each in group) == list(range(4096))
    node = NodeFigures(ranks, [Point(t, t, 0, MIB, MIB) for t in range(9)], [], "", 0)
    show_summary(JobResult(1, 0, 4096, exits=[NodeExits(1, "a", b"", node)]))
    table = capfd.readouterr().err.split("\n\n")[0].splitlines()[1:]
    assert len(table) <= 12 and max(map(len, table)) <= 80


def test_the_timeline_adds_up_nodes_that_were_sampled_at_different_times():
    often = [Point(t, 2 * t, t / 2, 10, 10) for t in range(41)]
    rarely = [Point(t, t, 0, 5, 5) for t in (0, 13, 40)]
    nodes = {
        host: NodeFigures([rank(number, 1)], points, [], "", 0)
        for number, (host, points) in enumerate({"a": often, "b": rarely}.items())
    }
    line = Usage(1, nodes).timeline
    assert {round(cpus, 6) for cpus in line.working} == {2.5} and set(line.in_mpi) == {0.5}
    assert (set(line.memory), set(line.largest)) == ({15}, {10})


def test_one_mistake_on_many_hosts_is_one_warning():
    crowded = [(f"node{n // 4}", Crowding([n], 8, 2, True, 64)) for n in range(64)]
    (warning,) = crowding_warnings(crowded)
    assert warning.startswith("ranks 0-63 on node[0-15]: a rank's 8 busy threads shared one core")
