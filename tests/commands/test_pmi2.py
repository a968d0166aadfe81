"""Programs that speak PMI-2, through the client that sites build MPICH and MVAPICH with."""

import pytest

from support.pmi2 import exchange_output, pmi2_checks
from support.programs import shell


def test_keys_node_attributes_and_the_ring(pyrun):
    job = [pmi2_checks(), "exchange"]
    result = pyrun.ok("-np", 1, job, ":", "-np", 2, job)
    assert result.lines == exchange_output([0, 0, 0], "(vector,(0,1,3))", apps=[0, 1, 1])


def test_each_node_has_attributes_of_its_own(pyrun):
    flags = ["--launcher", "local", "-H", "a:2,b:2", "--map-by", "node"]
    result = pyrun.ok(flags, pmi2_checks(), "exchange")
    assert result.lines == exchange_output([0, 1, 0, 1], "(vector,(0,2,1),(0,2,1))")


def test_names_and_the_size_of_the_universe(pyrun):
    result = pyrun.ok("--launcher", "local", "-H", "a:1,b:4", "-np", 2, pmi2_checks(), "names")
    assert result.lines == ["tag#0; port=1 among 5"] * 2


def test_a_spawn_of_two_programs(pyrun, tmp_path):
    assert pyrun.ok("-np", 1, pmi2_checks(), "spawn").lines == [
        f"0 of 3 has port and a;b in {tmp_path}",
        "1 of 3 has port and c d in /",
        "2 of 3 has port and c d in /",
    ]


@pytest.mark.parametrize(
    ("message", "status"),
    [("out of; luck", 1), ("application called MPI_Abort(MPI_COMM_WORLD, 42) - process 1", 42)],
)
def test_an_abort_ends_the_job_with_its_message(pyrun, message, status):
    pyrun("-np", 2, pmi2_checks(), "abort", message).expect(status, "rank 1", message)


def test_a_rank_that_does_not_finalize_fails_the_job(pyrun):
    pyrun("-np", 2, pmi2_checks(), "exit").expect(1, "rank 1", "MPI_Finalize")


def test_a_rank_that_never_comes_fails_the_job(pyrun):
    program = shell('[ "$PYRUN_RANK" = 1 ] || exec "$1" exchange', pmi2_checks())
    pyrun("-np", 2, program).expect(1, "rank 1", "wait")
