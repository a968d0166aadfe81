"""The examples of the registry and the name server, on real hosts."""

from support.programs import EXAMPLES
from support.universes import name_server


def test_the_work_queue_example(cluster):
    result = cluster.one_rank_each(3, "--fanout", 2).ok(EXAMPLES / "work_queue.py")
    assert result.stdout == "17984 primes below 200000, in 40 slices\n"


def test_two_runs_find_each_other_by_name(cluster):
    program = EXAMPLES / "rendezvous.py"
    with name_server(cluster.pyrun) as flags:
        waiting = cluster.pyrun.start(flags, "-H", "node01", "-np", 1, program, "atmosphere")
        ocean = cluster.pyrun.ok(flags, "-H", "node02,node03", "-ppn", 1, program, "ocean")
        assert ocean.stdout == "The ocean has met the atmosphere of 1 ranks\n"
        assert (
            waiting.finished().expect(0).stdout == "The atmosphere has met the ocean of 2 ranks\n"
        )
