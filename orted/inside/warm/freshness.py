"""Whether the warm process is still what a fresh rank would get from the same imports."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .importing import Imports
    from .program import RankProgram

# Read by the interpreter, the loader or the C library, under names that their files do not spell.
_ALWAYS = (b"PYTHON", b"LD_", b"LC_", b"LANG", b"MALLOC_", b"GLIBC_", b"OMP_", b"GOMP_", b"KMP_")
# These change from job to job, and count only if a module asked for them by name.
_PASSING = (
    *(b"PYRUN_", b"PMI", b"OMPI_COMM_", b"OMPI_UNIVERSE_", b"MASTER_", b"TORCHELASTIC_"),
    *(b"OMPI_MCA_mpi_yield", b"I_MPI_THREAD_YIELD", b"MPI_LOCAL", b"GROUP_WORLD_", b"ROLE_WORLD_"),
)
_PASSING_NAMES = (b"WORLD_SIZE", b"LOCAL_WORLD_SIZE", b"NODE_RANK", b"_", b"OLDPWD", b"SHLVL")
_CHUNK = 1 << 22


class Freshness:
    """Made right after the imports, which began at `began` (in ns) with `environment`."""

    def __init__(
        self,
        imports: Imports,
        program: RankProgram,
        environment: dict[bytes, bytes],
        libraries: list[str],
        began: int,
    ) -> None:
        self._imports = imports
        self._arguments = program.argv[1:]
        self._environment = environment
        self._libraries = libraries
        self._in_libraries: dict[bytes, bool] = {}
        self._names = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        self._candidates = self._find_candidates(program)
        paths = [sys.executable, f"{sys.prefix}/pyvenv.cfg", *libraries, *_module_files()]
        paths += [path for path in self._candidates if path.endswith(".pth")]
        self._files = {path: _stamp(path) for path in paths}
        # Of a file that changed meanwhile, we cannot know which version was read.
        now = time.time_ns()
        self._unsure = any(stamp and began < stamp[0] < now for stamp in self._files.values())

    def files_changed(self) -> bool:
        return self._unsure or any(_stamp(path) != old for path, old in self._files.items())

    def difference(self, program: RankProgram, environment: dict[bytes, bytes]) -> str:
        """What would make this app's imports come out otherwise; or nothing."""
        for name in sorted({name for name, _ in environment.items() ^ self._environment.items()}):
            if self._matters(name):
                return f"the variable {os.fsdecode(name)}"
        if self._imports.read_arguments and program.argv[1:] != self._arguments:
            return "their arguments"
        if self._find_candidates(program) != self._candidates:
            return "the modules beside their programs"
        return ""

    def _matters(self, name: bytes) -> bool:
        if name == b"OMP_NUM_THREADS":
            return False  # The daemon keeps a warm process for each value.
        if name.startswith(_ALWAYS) or os.fsdecode(name) in self._imports.readers:
            return True
        if name.startswith(_PASSING) or name in _PASSING_NAMES:
            return False
        if self._imports.read_all_variables or name == b"PATH":
            return True
        # We cannot see compiled code call getenv, but it must hold the name that it asks for.
        if name not in self._in_libraries:
            self._in_libraries[name] = any(_holds(path, name + b"\0") for path in self._libraries)
        return self._in_libraries[name]

    def _find_candidates(self, program: RankProgram) -> list[str]:
        """All along the program's path that an import of ours could have found, in order."""
        found = []
        for entry in (*program.import_path, *sys.path):
            folder = os.path.join(program.directory, entry)
            try:
                names = sorted(os.listdir(folder))
            except OSError:
                continue
            for name in names:
                stem, dot, ending = name.partition(".")
                is_code = not dot or ending.endswith(("py", "pyc", "so"))
                if (is_code and stem in self._names) or name.endswith((".pth", ".dist-info")):
                    found.append(os.path.join(folder, name))
        return found


def _module_files() -> list[str]:
    # Not getattr: a lazy module would import more.
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), type(sys)))
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return [file for file in files if isinstance(file, str)]


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _holds(path: str, text: bytes) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            offsets = range(0, os.fstat(file.fileno()).st_size, _CHUNK)
            return any(text in os.pread(file.fileno(), _CHUNK + len(text), at) for at in offsets)
    except OSError:
        return True
