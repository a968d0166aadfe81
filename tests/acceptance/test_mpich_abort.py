"""MPICH 4.1 to 4.3.0 send a fatal error's whole stack with their abort."""

import subprocess

import pytest

from support.needs import need_program

SEND_TO_NOBODY = b"""
#include <mpi.h>
int main(void) {
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1) MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""
MPI_ERR_RANK = 6  # The last byte of the error code, which is Hydra's status too.


@pytest.mark.parametrize("version", ["4.1.3", "4.2.3"])
def test_a_fatal_error_gives_its_own_status(pyrun, environment, tmp_path, version):
    prefix, program = environment(f"mpich-{version}", f"mpich=={version}"), tmp_path / "a"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath,{prefix}/lib"]
    compiler = [need_program("gcc"), "-o", program, "-x", "c", "-", *flags]
    subprocess.run(compiler, input=SEND_TO_NOBODY, check=True)
    pyrun("-np", 2, program).expect(MPI_ERR_RANK, "rank 1", "aborted the job", "Invalid rank")
