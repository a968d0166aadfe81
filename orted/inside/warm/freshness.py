"""Whether the warm process is still what a fresh rank would get from the same imports."""

from __future__ import annotations

import os
import sys
import time

from .libraries import any_holds, module_namespaces
from .variables import is_the_launchers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .importing import Imports
    from .program import RankProgram

# Read by the interpreter, the loader or the C library, under names that their files do not spell.
_ALWAYS = (b"PYTHON", b"LD_", b"LC_", b"LANG", b"MALLOC_", b"GLIBC_", b"OMP_", b"GOMP_", b"KMP_")
_OF_THE_SHELL = (b"_", b"OLDPWD", b"SHLVL")  # They count only if a module asked for them by name.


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
        self._names = {name.partition(".")[0] for name in (*sys.modules, *imports.watch.sought)}
        self._names.discard("__main__")
        self._candidates = self._find_candidates(program)
        paths = [sys.executable, f"{sys.prefix}/pyvenv.cfg", *libraries, *_module_files()]
        paths += [*imports.files_left, *imports.watch.outside.paths]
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
        if name.startswith(_ALWAYS) or os.fsdecode(name) in self._imports.watch.used:
            return True
        if is_the_launchers(os.fsdecode(name)) or name in _OF_THE_SHELL:
            return False
        if self._imports.watch.read_all_variables or name == b"PATH":
            return True
        if name not in self._in_libraries:
            self._in_libraries[name] = any_holds(self._libraries, name)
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
    files = (names.get("__file__") for names in module_namespaces())
    return [file for file in files if isinstance(file, str)]


def _stamp(path: str) -> tuple[int, ...] | None:
    """By opening the file: NFS answers `stat` from its cache, but asks the server at `open`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
