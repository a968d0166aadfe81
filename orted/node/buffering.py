"""Seeing to it that what a rank has printed does not die with it in a buffer.

Python and gfortran obey variables (environment.py). C's stdio flushes each line only on a terminal,
so Open MPI's programs get one, as from its mpirun. Others keep a pipe, which is far faster.
"""

import os
import time
from functools import lru_cache

from pyrun.orted.system.programs import find, is_compiled
from pyrun.orted.system.python_command import is_python_name, parse
from pyrun.protocol.job import App, JobSpec

HIDDEN_OPEN_MPI = (
    "The program uses Open MPI, but a wrapper hid that from pyrun, so its last lines on stdout may "
    "have been lost in a buffer. Give --output-pty on to keep them."
)
_MAX_WORDS = 256  # Of a command. The rest are its data.


def unbuffered(argv: list[str], environment: dict[str, str]) -> list[str]:
    """With -E or -I, Python does not look at its variable."""
    if is_python_name(argv[0]) and environment.get("PYTHONUNBUFFERED"):
        switches = parse(argv).switches
        if "-u" not in switches and ("-E" in switches or "-I" in switches):
            return [argv[0], "-u", *argv[1:]]
    return argv


def is_python(app: App) -> bool:
    return app.python or any(is_python_name(word) or word.endswith(".py") for word in app.argv)


def needs_terminal(spec: JobSpec, app: App, environment: dict[str, str]) -> bool:
    """Whether lines would be lost or unseen without one, however many ranks there are."""
    if spec.output_pty is not None:
        return spec.output_pty
    if spec.stall_timeout and not is_python(app):  # A full buffer an hour looks like silence.
        return True
    words = (word for word in app.argv[:_MAX_WORDS] if word[:1] != "-" and "\n" not in word)
    programs = (find(word, app.cwd, environment.get("PATH", os.defpath)) for word in words)
    libraries, second = environment.get("LD_LIBRARY_PATH", ""), int(time.monotonic())
    return any(_links_open_mpi(each, libraries, second) for each in programs if each)


@lru_cache(maxsize=64)
def _links_open_mpi(program: str, library_path: str, _second: int) -> bool:
    """Jobs that start within one second share an answer."""
    if not (os.access(program, os.X_OK) and is_compiled(program)):
        return False
    from pyrun.orted.system.libraries import links_open_mpi

    return links_open_mpi(program, library_path)
