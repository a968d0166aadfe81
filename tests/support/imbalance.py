"""MPI programs with a rank that holds the others up, in C and in Python."""

import json

# Its arguments: how rank 1 is slow, the number of steps, and the milliseconds of work in each.
# Work goes by CPU time, and so is the same on a busy machine. Rank 0 takes 96 MiB.
IN_C = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

char *volatile kept;

static void work(int milliseconds, int ask_mpi) {
    clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000);
    while (clock() < end)
        for (volatile int turn = 0; turn < 20000; turn++)
            if (ask_mpi) MPI_Wtime();
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) kept = memset(malloc(96 << 20), 1, 96 << 20);
    printf("rank %d pid %d\n", rank, getpid());
    fflush(stdout);
    for (int step = 0; step < atoi(argv[2]); step++) {
        int sleeps = rank == 1 && !strcmp(argv[1], "sleeps");
        work(atoi(argv[3]) * (rank == 1 && !sleeps ? 10 : 1), !strcmp(argv[1], "polls"));
        if (sleeps) usleep(500000);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
"""

IN_PYTHON = """\
import time
from mpi4py import MPI

def relax(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: sum(range(2000))

for step in range(5):
    relax(0.2 if MPI.COMM_WORLD.rank == 1 else 0.02)
    MPI.COMM_WORLD.barrier()
"""


def usage_in(report):
    (usage,) = json.loads(report.read_text())["usage"]
    return usage


def named(usage, kind):
    return [rank for each in usage["outliers"] if each["kind"] == kind for rank in each["ranks"]]


def speedscope(path):
    """Each profile's seconds by function, once the file has been checked against the format."""
    document = json.loads(path.read_text())
    assert document["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    frames, profiles = document["shared"]["frames"], {}
    for profile in document["profiles"]:
        assert (profile["type"], profile["unit"]) == ("sampled", "seconds")
        assert abs(profile["endValue"] - profile["startValue"] - sum(profile["weights"])) < 1e-6
        functions = profiles[profile["name"]] = {}
        for stack, weight in zip(profile["samples"], profile["weights"], strict=True):
            assert weight > 0 and all(0 <= index < len(frames) for index in stack)
            for name in {frames[index]["name"] for index in stack}:
                functions[name] = functions.get(name, 0) + weight
    return profiles
