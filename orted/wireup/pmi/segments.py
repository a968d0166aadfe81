"""The files in shared memory that MPICH and Intel MPI leave behind when their ranks are killed."""

import re

from pyrun.protocol.text import encode

_PASSED_ON = re.compile(r"/dev/shm/(mpich_shar_tmp|Intel_MPI_)\w{6}", re.ASCII)


def of_job(name: str) -> list[str]:
    """How the paths of MPICH 5's begin: it names them for the FNV-1a hash of the job's name."""
    value = 2166136261
    for byte in encode(name):
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return [f"/dev/shm/mpich_{kind}_{value:x}_" for kind in ("shm", "vci")]


def named_by(value: str) -> list[str]:
    """In the others one rank makes the file and puts its path, in hexadecimal, for its neighbours.

    It is removed only once all of them have opened it.
    """
    try:
        path = bytes.fromhex(value).rstrip(b"\0").decode()
    except ValueError:
        return []
    return [path] if _PASSED_ON.fullmatch(path) else []
