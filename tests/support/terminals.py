"""Talking to debuggers on a pty, and seeing what a terminal would show."""

import subprocess
import termios

import pyte

from .needs import need_program
from .runner import BIN

SIZE = 24, 80
PDB, GDB = r"\(Pdb\) ", r"\(gdb\) "

# It crashes on the rank that its argument names. With none, it runs until there is a file `go`.
_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int rank;
int compute(int *value) {
    return *value + rank;
}
int main(int argc, char **argv) {
    int one = 1;
    rank = atoi(getenv("PYRUN_RANK"));
    printf("rank %d pid %d\n", rank, getpid());
    fflush(stdout);
    compute(argc > 1 && atoi(argv[1]) == rank ? NULL : &one);
    while (access("go", F_OK)) usleep(20000);
    return 0;
}
"""


def native_program(folder):
    need_program("gdb")
    (folder / "solver.c").write_text(_PROGRAM)
    subprocess.run([need_program("gcc"), "-g", "-o", "solver", "solver.c"], cwd=folder, check=True)
    return folder / "solver"


def enter(command, keys, expected):
    """Type, and wait for one more match of a pattern than there was."""
    before = len(command.until_output(f"{expected}|\\A")) - 1
    command.write(keys)
    return command.until_output(expected, before + 1)[-1]


def attach(runner, universe, rank):
    return runner.spawn(BIN / "pyorted", "attach", "-u", universe, 1, rank, terminal=SIZE)


def modes(command):
    return termios.tcgetattr(command._keyboard)


def is_cooked(command):
    wanted, (_, _, _, local, _, _, keys) = termios.ICANON | termios.ECHO, modes(command)
    return local & wanted == wanted and keys[termios.VINTR] == b"\x03"


def screen(data, size=SIZE):
    """The lines that a terminal holds after this output, with those that have scrolled away."""
    display = pyte.HistoryScreen(size[1], size[0], history=10_000)
    pyte.ByteStream(display).feed(data)
    gone = ["".join(row[x].data for x in range(size[1])) for row in display.history.top]
    return [line.rstrip() for line in "\n".join([*gone, *display.display]).rstrip().splitlines()]
