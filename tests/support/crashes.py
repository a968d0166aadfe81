"""Programs that crash at a known line, and reading what pyrun makes of that."""

import json
import re
import subprocess

from .needs import need_program

# Its first argument says how it fails, and its second on which rank: by default, on all.
SOLVER = """\
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef MPI
#include <mpi.h>
#endif
double *volatile grid;
void *smooth(void *unused) {
    grid[0] = 0.5;
    return unused;
}
int descend(int depth) { return depth < 0 ? 0 : 1 + descend(depth + 1); }
void give_up(int number) { _exit(3); }
int main(int argc, char **argv) {
    pthread_t thread;
#ifdef MPI
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    if (argc > 2 && strcmp(argv[2], getenv("PYRUN_RANK"))) pause();
    if (!strcmp(argv[1], "later")) while (access("go", F_OK)) usleep(20000);
    if (!strcmp(argv[1], "handled")) signal(SIGSEGV, give_up);
    if (!strcmp(argv[1], "recursion")) descend(0);
    if (!strcmp(argv[1], "thread")) { pthread_create(&thread, 0, smooth, 0); pause(); }
    assert(strcmp(argv[1], "assert"));
    smooth(0);
    return 0;
}
"""
SMOOTH = "smooth", 12, "grid[0] = 0.5;"


def build(folder, *flags, compiler="gcc", name="solver.c", text=SOLVER):
    (folder / name).write_text(text)
    argv = [need_program(str(compiler)), "-pthread", name, *flags, "-o", "solver"]
    subprocess.run(argv, cwd=folder, check=True)
    return "./solver"


def build_with(mpi, folder, *flags):
    own = "-g", "-DMPI", f"-Wl,-rpath,{mpi.prefix}/lib"
    return build(folder, *own, *flags, compiler=mpi.prefix / "bin/mpicc")


def cause_in(folder):
    """Of the file that `--report report` has written."""
    return json.loads((folder / "report").read_text())["failures"][0]


def place_in(folder):
    place = cause_in(folder)["crash"]["place"]
    return place["function"], place["line"], place["source"]


def report_on(screen):
    """The lines of the last report on a terminal, without colours."""
    text = re.sub(r"\x1b\[[\d;]*m", "", screen).replace("\r", "")
    return text[text.rindex("pyrun: rank") :].splitlines()
