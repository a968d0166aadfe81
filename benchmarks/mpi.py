"""MPI programs from start to end, beside each library's own launcher."""

import subprocess

HELLO = b"""
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Finalize();
    return size != atoi(argv[1]);
}
"""
# Open MPI would spend a second of both launchers' time on looking for networks.
SHARED_MEMORY_ONLY = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}


def compile_hello(bench, prefix):
    program = bench.scratch / f"hello-{prefix.name}"
    mpicc = [prefix / "bin/mpicc", "-o", program, "-x", "c", "-", "-x", "none"]
    subprocess.run([*mpicc, f"-Wl,-rpath,{prefix}/lib"], input=HELLO, check=True)
    return program


def run(bench):
    for library, prefix, peer, native in (
        ("MPICH", bench.mpich_prefix, "Hydra", bench.hydra),
        ("Open MPI", bench.openmpi_prefix, "Open MPI", bench.openmpi),
    ):
        hello = compile_hello(bench, prefix)
        for count in 2, 16:
            job = ["-np", count, hello, count]
            bench.compare(
                f"MPI hello, {count} ranks of {library}",
                {"pyrun": [bench.pyrun, *job], peer: [*native, *job]},
                runs=7,
                limit=30,
                env=SHARED_MEMORY_ONLY,
            )
