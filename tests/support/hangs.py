"""Programs that hang, and looking at their stacks."""

import json

from .waiting import until

# Rank 2 stays out of the barrier until the file `go` exists.
SOLVER = """\
import os, time, pyrun

def load(me):
    while me.rank == 2 and not os.path.exists("go"): time.sleep(0.05)

def main():
    me = pyrun.init()
    load(me)
    me.barrier()

main()
"""

DEADLOCK = """
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    puts("ready");
    fflush(stdout);
    if (rank == 1) MPI_Recv(&rank, 1, MPI_INT, 0, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


def stacks_of(pyrun, job):
    return json.loads(pyrun.pyorted("stack", "-u", job.pid, "--json").expect(0).stdout)


def groups_by_ranks(stacks):
    return {tuple(group["ranks"]): group for group in stacks["groups"]}


def until_stacks(pyrun, job, *groups, absent=None):
    """The job's stacks, once its ranks fall into these groups and others wait for `absent`."""
    seen = []

    def settled():
        seen[:] = [result := pyrun.pyorted("stack", "-u", job.pid, "--json")]
        assert job.running, job.so_far()
        if result.status != 0:  # It has not been launched yet.
            return None
        stacks = json.loads(result.stdout)
        grouped = not groups or [group["ranks"] for group in stacks["groups"]] == list(groups)
        waiting = not absent or [wait["absent"] for wait in stacks["waits"]] == [absent]
        return grouped and waiting and stacks

    return until(settled, f"the groups {groups}, without {absent}", seen=lambda: repr(seen))
