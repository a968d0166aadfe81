"""What --summary costs a job whose ranks keep every CPU busy, and wait for each other often."""

import json
import os
import subprocess

from benchmarks.harness import AtMost
from benchmarks.mpi import SHARED_MEMORY_ONLY

# A step takes about a millisecond, so whatever delays one rank delays all.
SOLVER = b"""
#include <mpi.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int step = 0; step < 10000; step++) {
        double mine = 1, sum;
        for (int cell = 0; cell < 400000; cell++) mine = mine * 1.0000001 + 1e-9;
        MPI_Allreduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
"""


def run(bench):
    prefix, solver = bench.mpich_prefix, bench.scratch / "solver"
    mpicc = [prefix / "bin/mpicc", "-O1", "-o", solver, "-x", "c", "-", "-x", "none"]
    subprocess.run([*mpicc, f"-Wl,-rpath,{prefix}/lib"], input=SOLVER, check=True)
    count = len(os.sched_getaffinity(0))
    job = ["-np", count, "--oversubscribe", solver]
    bench.compare(
        f"--summary on {count} busy MPI ranks",
        {"pyrun --summary": [bench.pyrun, "--summary", *job], "pyrun": [bench.pyrun, *job]},
        AtMost(1.01, "pyrun"),
        runs=7,
        warm_up=False,
        env=SHARED_MEMORY_ONLY,
    )

    report = bench.scratch / "usage.json"
    seconds = bench.time(
        [bench.pyrun, "--report", report, "-np", 64, "--oversubscribe", "sleep", 20]
    )
    (usage,) = json.loads(report.read_text())["usage"]
    bench.record(
        "The sampling of 64 ranks on one node, of one CPU",
        {"pyrun --summary": 100 * usage["sampling_cpu"] / seconds},
        AtMost(1),
        unit="%",
    )
