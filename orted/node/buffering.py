"""Seeing to it that what a rank has printed does not die with it in a buffer.

Python and gfortran obey variables (environment.py). C's stdio flushes each line only on a terminal,
so Open MPI's programs get one, as from its mpirun. Others keep a pipe, which is far faster.
"""

import os

from pyrun.orted.node.output import open_terminal
from pyrun.orted.system.programs import Program
from pyrun.orted.system.python_command import is_python_name, parse
from pyrun.protocol.job import App, JobSpec

HIDDEN_OPEN_MPI = (
    "The program uses Open MPI, but a wrapper hid that from pyrun, so its last lines on stdout may "
    "have been lost in a buffer. Give --output-pty on to keep them."
)


def unbuffered(argv: list[str], environment: dict[str, str]) -> list[str]:
    """With -E or -I, Python does not look at its variable."""
    if is_python_name(argv[0]) and environment.get("PYTHONUNBUFFERED"):
        switches = parse(argv).switches
        if "-u" not in switches and ("-E" in switches or "-I" in switches):
            return [argv[0], "-u", *argv[1:]]
    return argv


def is_python(app: App) -> bool:
    return app.python or any(is_python_name(word) or word.endswith(".py") for word in app.argv)


def needs_terminal(spec: JobSpec, program: Program) -> bool:
    """Whether lines would be lost or unseen without one, however many ranks there are."""
    if spec.output_pty is not None:
        return spec.output_pty
    # A full buffer an hour looks like silence. Python is no exception: its variable may be off,
    # and does nothing for the programs that it starts.
    return bool(spec.stall_timeout) or program.links_open_mpi


def open_stderr(spec: JobSpec, may_take_one: bool) -> tuple[int, int, str]:
    """Our end, the rank's, and the path of that if it is a terminal, as the caller's stderr is."""
    if spec.error_terminal and spec.output_pty is not False and may_take_one:
        try:
            ours, theirs = open_terminal(*spec.error_terminal)
            return ours, theirs, os.ttyname(theirs)
        except OSError:
            pass  # The machine has none left.
    return *os.pipe(), ""
