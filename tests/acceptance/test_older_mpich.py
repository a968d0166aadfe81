"""MPICH 4.1 and 4.2 abort with a whole error stack, and as one rank make no shared memory."""

import subprocess

import pytest

from support.needs import need_program

SEND_TO_NOBODY = b"""
#include <mpi.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int rank;
    MPI_Init(0, 0);
    if (argc > 1) pause();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1) MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""
MPI_ERR_RANK = 6  # The last byte of the error code, which is Hydra's status too.


@pytest.fixture(params=["4.1.3", "4.2.3"])
def program(request, environment, tmp_path):
    prefix = environment(f"mpich-{request.param}", f"mpich=={request.param}")
    program = tmp_path / "a"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath,{prefix}/lib"]
    compiler = [need_program("gcc"), "-o", program, "-x", "c", "-", *flags]
    subprocess.run(compiler, input=SEND_TO_NOBODY, check=True)
    return program


def test_a_fatal_error_gives_its_own_status(pyrun, program):
    pyrun("-np", 2, program).expect(MPI_ERR_RANK, "rank 1", "aborted the job", "Invalid rank")


def test_unconnected_ranks_are_ended_early(pyrun, program):
    pyrun("-np", 2, "env", "-u", "PMI_FD", program, "stay").expect(125, "did not connect", "PMI_FD")
