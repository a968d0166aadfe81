"""Both MPI libraries on three real hosts, over ssh and under Slurm."""

import pytest

from support.mpi_checks import CHECKS, DYNAMIC, OVER_LIBFABRIC, QUICK, eager_output, sum_of
from support.programs import EXAMPLES, send_modes_output
from support.spawning import spawner

pytestmark = pytest.mark.slow  # conftest.py cannot see the cluster behind `three_hosts`.


@pytest.fixture(params=["ssh", "slurm"])
def three_hosts(request):
    """A runner that has two slots on each of three hosts."""
    if request.param == "slurm":
        slurm = request.getfixturevalue("slurm")
        return slurm.pyrun.under("salloc", "--quiet", "-N3", "--ntasks-per-node=2")
    return request.getfixturevalue("cluster").pyrun.using("-H", "node01:2,node02:2,node03:2")


def test_the_four_send_modes(three_hosts, mpi):
    result = three_hosts.ok("-N", 1, mpi.compile(EXAMPLES / "send_modes.c"), env=QUICK)
    assert result.stdout == send_modes_output(3)


def test_an_allreduce_on_uneven_hosts(three_hosts, mpi):
    flags = ["-np", 4, "--map-by", "node"]
    assert three_hosts.ok(flags, mpi.compile(CHECKS), "allreduce", env=QUICK).stdout == sum_of(4)


def test_abort(three_hosts, mpi):
    three_hosts("-N", 1, mpi.compile(CHECKS), "abort", env=QUICK).expect(42, "rank 2", "node03")


def test_spawn(three_hosts, mpi):
    result = three_hosts.ok("-np", 1, mpi.compile(CHECKS), "spawn", 1, 4, env=DYNAMIC)
    assert "5 together, total 40" in result.lines


@pytest.mark.parametrize("first", [[], ["-H", "node01"]], ids=["from one host", "from a tree"])
def test_a_spawn_adds_hosts_over_ssh(cluster, mpi, tmp_path, first):
    program = spawner(mpi, tmp_path, (2, {"add-host": "node03,node02"}))
    assert cluster.pyrun.ok(first, "-np", 1, program, env=DYNAMIC).stdout == "node03 node02\n"


def test_under_slurm_a_spawn_adds_only_hosts_of_the_allocation(slurm, openmpi, tmp_path):
    program = spawner(openmpi, tmp_path, (1, {"add-host": "node02"}), (1, {"add-host": "node03"}))
    pyrun = slurm.pyrun.under("salloc", "--quiet", "-N2", "-w", "node01,node02")
    result = pyrun("-H", "node01", "-np", 1, program, env=DYNAMIC)
    assert result.expect(0, "allocation does not have node03").stdout == "node02\nrefused\n"


@pytest.mark.parametrize(
    ("library", "env"),
    [("openmpi", QUICK), ("mpich", {}), ("mpich", OVER_LIBFABRIC)],
    ids=["openmpi", "mpich", "mpich over libfabric"],
)
def test_messages_around_the_eager_limits(cluster, request, library, env):
    program = request.getfixturevalue(library).compile(CHECKS)
    result = cluster.pyrun.ok("-H", "node01,node02,node03", "-N", 1, program, "eager", env=env)
    assert result.stdout == eager_output(3)
