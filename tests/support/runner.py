"""Runs the installed commands for one test, and finds whatever they leave behind.

Every process started here carries a variable that no other test's does, and hands it down. That
finds a survivor however it has detached itself, and never somebody else's process.
"""

import copy
import os
import shlex
import sys
import uuid
from pathlib import Path

from . import processes, tracebacks
from .command import Command, flatten
from .waiting import DEADLINE, until

BIN = Path(sys.executable).parent
MARK = "TEST_MARK"

# What an outer launcher, a scheduler or a developer's shell may have set.
_FOREIGN = ("PYRUN_", "PMI", "OMPI_", "PRTE_", "HYDRA_", "I_MPI_", "MPIEXEC_", "SLURM", "PBS_")
_FOREIGN += ("LSB_", "PYTHON", "OMP_", "CUDA_", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")

# pyrun keeps its secret in the configuration folder, and must not write to the developer's. All
# workers share this one, for each sees the others' universes. Tests call the API in-process too.
DEVELOPERS_ENV = dict(os.environ)
os.environ["XDG_CONFIG_HOME"] = f"{sys.prefix}/config"


class Runner:
    """`runner("-np", 2, "true")` runs pyrun to its end; the methods do the rest.

    Arguments may be numbers, paths and nested lists. Keywords are those of Command, with
    `env` adding to the environment (None removes a variable) and `timeout` for the wait.
    """

    def __init__(self, cwd, tmpdir):
        self.cwd, self.tmpdir = cwd, tmpdir
        self.way = "plain"
        self.may_stay = lambda pid: False  # Whether a process is meant to outlast its command.
        self.flags = []  # Given to pyrun before a test's own arguments.
        self.prefix = []  # What commands run under, such as salloc.
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        self.env |= {
            MARK: uuid.uuid4().hex,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "TMPDIR": str(tmpdir),
            "XDG_STATE_HOME": f"{tmpdir}-state",  # For the logs of `pyorted start`.
            "TERM": "xterm",
        }
        self._commands = []

    def using(self, *flags):
        """The same runner, with further flags for each pyrun."""
        other = copy.copy(self)
        other.flags = [*self.flags, *flags]
        return other

    def under(self, *prefix):
        """The same runner, with each command run through another."""
        other = copy.copy(self)
        other.prefix = [*self.prefix, *prefix]
        return other

    def argv(self, *args):
        return flatten([BIN / "pyrun", self.flags, args])

    def line(self, *args):
        """The pyrun command as text, for a shell script."""
        return shlex.join(self.argv(*args))

    def spawn(self, *argv, env=None, **options):
        """Start any command."""
        merged = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        command = Command([self.prefix, argv], env=merged, **{"cwd": self.cwd} | options)
        self._commands.append(command)
        return command

    def run(self, *argv, timeout=DEADLINE, **options):
        """Run any command to its end."""
        return self.spawn(*argv, **options).finished(timeout)

    def start(self, *args, **options):
        """Start pyrun in the background."""
        return self.spawn(self.argv(*args), **options)

    def __call__(self, *args, **options):
        return self.run(self.argv(*args), **options)

    def ok(self, *args, **options):
        """Run pyrun, which must succeed."""
        return self(*args, **options).expect(0)

    def pyorted(self, *args, **options):
        return self.run(BIN / "pyorted", args, **options)

    def processes(self):
        return processes.with_variable(MARK, self.env[MARK])

    def survivors(self):
        return [pid for pid in self.processes() if not self.may_stay(pid)]

    def until_no_survivors(self, timeout=20):
        until(
            lambda: not self.survivors(),
            "every process to be gone",
            timeout=timeout,
            seen=lambda: processes.describe(self.survivors()),
        )

    def until_nothing_is_left(self):
        """Neither a process nor a temporary file."""
        self.until_no_survivors()
        assert list(self.tmpdir.iterdir()) == []

    def discard_commands(self):
        for command in self._commands:
            command.discard()

    def close(self):
        """Kill what the test left running on purpose, and fail if anything outlives that."""
        try:
            self.discard_commands()
            self.until_no_survivors()
        finally:
            processes.kill(self.survivors())
            self._look_for_tracebacks()

    def _look_for_tracebacks(self):
        for command in self._commands:
            result = command.last_output()
            for data in result.stdout_bytes, result.stderr_bytes:
                tracebacks.inspect(f"the output of `{shlex.join(result.argv)[:300]}`", data)
        tracebacks.inspect_folder(self.cwd)
        tracebacks.inspect_folder(f"{self.tmpdir}-state/pyrun")
