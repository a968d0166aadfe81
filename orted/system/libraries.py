"""Whether a program links Open MPI, itself or through its libraries, as LAMMPS and PETSc do.

It follows the names in ELF files as the loader would, and runs nothing.
"""

import os
import re
import struct
from functools import lru_cache

# MPICH and its kin, Intel MPI among them, keep to .so.12.
_OPEN_MPI = re.compile(r"libmpi(_ibm)?\.so\.(3|[2-9]\d+)\b|libopen-pal\.so")
_NEVER_LEAD_TO_MPI = re.compile(r"ld-|ld64|lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|z)\.so")
_MAX_FILES = 256
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29


def links_open_mpi(program: str, library_path: str) -> bool:
    files: list[tuple[str, list[str]]] = [(os.path.realpath(program), [])]
    seen: set[str] = set()
    for path, inherited in files:
        needed, run_path = _dynamic_section(path)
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


def _dynamic_section(path: str) -> tuple[list[str], list[str]]:
    """The libraries that a 64-bit, little-endian ELF file needs, and the folders that it names."""
    try:
        with open(path, "rb") as file:

            def read(offset: int, size: int) -> bytes:
                return os.pread(file.fileno(), min(size, 1 << 16), offset)

            header = read(0, 64)
            if not header.startswith(b"\x7fELF\2\1"):
                return [], []
            offset, count = struct.unpack_from("<Q16xH", header, 32)
            segments = list(struct.iter_unpack("<I4xQQ8xQ16x", read(offset, 56 * count)))
            table = b"".join(
                read(at, size) for kind, at, _, size in segments if kind == _PT_DYNAMIC
            )
            entries = list(struct.iter_unpack("<qQ", table))
            address = dict(entries).get(_DT_STRTAB, -1)
            strings = sum(
                at + address - start
                for kind, at, start, size in segments
                if kind == _PT_LOAD and start <= address < start + size
            )

            def texts(*tags: int) -> list[str]:
                found = (read(strings + at, 1 << 13) for tag, at in entries if tag in tags)
                return [os.fsdecode(each.partition(b"\0")[0]) for each in found]

            origin = os.path.dirname(path)
            listed = ":".join(texts(_DT_RPATH, _DT_RUNPATH))
            listed = listed.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)
            return texts(_DT_NEEDED), list(filter(None, listed.split(":")))
    except (OSError, ValueError, OverflowError, struct.error):
        return [], []


@lru_cache(maxsize=1)
def _system_libraries() -> dict[str, str]:
    """The paths in the loader's cache, by name. A daemon reads it once."""
    try:
        with open("/etc/ld.so.cache", "rb") as file:
            paths = re.findall(rb"(?<=\0)/[^\0]+", file.read())
    except OSError:
        return {}
    return {os.path.basename(path): path for path in map(os.fsdecode, reversed(paths))}
