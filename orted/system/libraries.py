"""Whether a program links Open MPI, itself or through its libraries, as LAMMPS and PETSc do.

It follows the names in ELF files as the loader would, and runs nothing.
"""

import os
import re
from functools import lru_cache

from pyrun.orted.system.elf import dynamic_section

# MPICH and its kin, Intel MPI among them, keep to .so.12.
_OPEN_MPI = re.compile(r"libmpi(_ibm)?\.so\.(3|[2-9]\d+)\b|libopen-pal\.so")
_NEVER_LEAD_TO_MPI = re.compile(r"ld-|ld64|lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|z)\.so")
_MAX_FILES = 256


def links_open_mpi(program: str, library_path: str) -> bool:
    files: list[tuple[str, list[str]]] = [(os.path.realpath(program), [])]
    seen: set[str] = set()
    for path, inherited in files:
        needed, run_path = dynamic_section(path)
        if any(map(_OPEN_MPI.match, map(os.path.basename, needed))):
            return True
        folders = run_path + inherited
        for name in needed:
            if name not in seen and len(seen) < _MAX_FILES and not _NEVER_LEAD_TO_MPI.match(name):
                seen.add(name)
                places = [os.path.join(each, name) for each in (*folders, *library_path.split(":"))]
                found = next(filter(os.path.isfile, places), None) or _system_libraries().get(name)
                files += [(found, folders)] if found else []
    return False


def needed_by(path: str) -> list[str]:
    return dynamic_section(path)[0]


@lru_cache(maxsize=1)
def _system_libraries() -> dict[str, str]:
    """The paths in the loader's cache, by name. A daemon reads it once."""
    try:
        with open("/etc/ld.so.cache", "rb") as file:
            paths = re.findall(rb"(?<=\0)/[^\0]+", file.read())
    except OSError:
        return {}
    return {os.path.basename(path): path for path in map(os.fsdecode, reversed(paths))}
