"""Resizing the numerical libraries' thread pools, for a rank unlike the one they were sized for."""

from __future__ import annotations

import os
import sys

from . import libraries

_OPENBLAS = [f"{a}openblas_set_num_threads{b}" for a in ("", "scipy_") for b in ("", "64_", "_64")]
# Part of the library's name, the variable that it prefers to OpenMP's, and its setters.
_POOLS = (
    ("openblas", "OPENBLAS_NUM_THREADS", _OPENBLAS),
    ("mkl_rt", "MKL_NUM_THREADS", ["MKL_Set_Num_Threads"]),
    ("blis", "BLIS_NUM_THREADS", ["bli_thread_set_num_threads"]),
    ("omp", "", ["omp_set_num_threads"]),
)


class ThreadPools:
    """Made right after the imports."""

    def __init__(self, paths: list[str]) -> None:
        self._sized_for = _wanted()
        self._setters = [
            (library, setter)
            for library, variable, names in _POOLS
            if variable not in os.environ
            for setter in libraries.functions(paths, library, *names)
        ]

    def fit(self) -> None:
        """In a rank, once it has its variables and its CPUs."""
        threads, cpus = _wanted()
        if (threads, min(threads, cpus)) == (self._sized_for[0], min(self._sized_for)):
            return
        for library, setter in self._setters:
            setter(min(threads, cpus) if library == "openblas" else threads)
        if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
            torch.set_num_threads(_count("MKL_NUM_THREADS") or threads)  # type: ignore[union-attr]


def _wanted() -> tuple[int, int]:
    cpus = len(os.sched_getaffinity(0))
    return _count("OMP_NUM_THREADS") or cpus, cpus


def _count(variable: str) -> int:
    outermost = os.environ.get(variable, "").partition(",")[0]
    return int(outermost) if outermost.isdecimal() else 0
