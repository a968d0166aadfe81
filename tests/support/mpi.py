"""An MPI library's wheel, with mpi4py, in an environment that `make mpi` has set up."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from .needs import need, need_program


class Mpi:
    def __init__(self, name):
        self.name = name
        self.prefix = Path(sys.prefix, "mpi", name)
        need((self.prefix / ".installed").exists(), f"{name} is not set up: run `make mpi`")
        self.python = self.prefix / "bin/python"  # Has mpi4py, and not pyrun.
        self.mpiexec = self.prefix / "bin/mpiexec"

    def compile(self, source):
        """The program built from a C file or from C text. It is built once, and kept."""
        name, text = (
            (source.stem, source.read_text()) if isinstance(source, Path) else ("a", source)
        )
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        program = self.prefix / "programs" / digest / name
        if not program.exists():
            need_program("gcc")
            program.parent.mkdir(parents=True, exist_ok=True)
            draft = program.with_suffix(f".{os.getpid()}")  # Another worker may be at it too.
            mpicc = [self.prefix / "bin/mpicc", "-Wall", "-o", draft, "-x", "c", "-", "-x", "none"]
            subprocess.run(
                [*mpicc, f"-Wl,-rpath,{self.prefix}/lib"], input=text.encode(), check=True
            )
            draft.rename(program)
        return program
