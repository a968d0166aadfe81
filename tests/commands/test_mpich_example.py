"""Unmodified MPICH programs wire up, and their failures end the job."""

import os

import pytest

from support.programs import EXAMPLES, python, send_modes_output
from support.ways import every_way, every_way_of_python

SEND_MODES = EXAMPLES / "send_modes.c"

# Rank 1 leaves as its argument says, while the others wait for it.
LEAVE = """
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank != 1) pause();
    if (argv[1][0] == 'a') MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    if (argv[1][0] == 'e') exit(0);
    _exit(0);
}
"""


@every_way
def test_the_four_send_modes_in_c(pyrun, mpich):
    result = pyrun.ok("-np", 3, mpich.compile(SEND_MODES))
    assert (result.stdout, result.stderr) == (send_modes_output(3), "")


@every_way_of_python
def test_the_four_send_modes_with_mpi4py(pyrun, mpich):
    result = pyrun.ok("-np", 2, mpich.python, EXAMPLES / "send_modes.py")
    assert (result.stdout, result.stderr) == (send_modes_output(2), "")


def test_several_apps_are_one_world_and_know_their_number(pyrun, mpich):
    code = """
        from mpi4py import MPI
        say(MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.Get_attr(MPI.APPNUM)))
    """
    program = python(code, mpich.python)
    assert pyrun.ok("-np", 1, program, ":", "-np", 2, program).lines == ["[0, 1, 1]"] * 3


@every_way
def test_mpi_abort_ends_the_job_with_its_code(pyrun, mpich):
    pyrun("-np", 3, mpich.compile(LEAVE), "abort", 42).expect(42, "rank 1")
    pyrun.until_nothing_is_left()


@every_way
@pytest.mark.parametrize("how", ["exit", "_exit"])
def test_a_rank_that_exits_between_init_and_finalize_fails_the_job(pyrun, mpich, how):
    result = pyrun("-np", 2, mpich.compile(LEAVE), how)
    assert result.status != 0
    result.expect(result.status, "rank 1", "MPI_Finalize")


def test_an_mpi_job_nests_inside_pyrun(pyrun, mpich):
    result = pyrun.ok("-np", 1, "pyrun", "-np", 2, mpich.compile(SEND_MODES))
    assert result.stdout == send_modes_output(2)


def test_an_mpi_job_nests_inside_another_launcher(pyrun, mpich, mpi):
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    outer = pyrun.under(mpi.mpiexec, "-np", 1)
    result = outer.ok("-np", 2, mpich.compile(SEND_MODES), env=as_root)
    assert result.stdout == send_modes_output(2)


def test_mpi_works_with_a_tmpdir_of_400_characters(pyrun, mpich, tmp_path):
    folder = tmp_path / ("t" * 200) / ("u" * 200)
    folder.mkdir(parents=True)
    result = pyrun.ok("-np", 2, mpich.compile(SEND_MODES), env={"TMPDIR": folder})
    assert (result.stdout, os.listdir(folder)) == (send_modes_output(2), [])
