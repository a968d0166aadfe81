"""Warns of ranks that use MPI and never reach us: each is then a world of its own, and exits 0.

It sits among the dialects, which see the ranks start and end. Rank 0's node speaks for the job,
and goes by rank 0: by its program's file, and by a few looks at what its processes have loaded.
"""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyrun.orted.node import procfs, programs

if TYPE_CHECKING:
    from pyrun.orted.node.part import LocalRank, Part

_FIRST_PAUSE = 0.05  # Seconds until the first look. Each pause is a quarter longer than the last.
_PATIENCE = 30.0  # How long a program may take to reach MPI_Init before we speak up.
_MAX_PROCESSES = 16

_WARNING = """\
pyrun: WARNING: THESE {size} RANKS ARE NOT CONNECTED. Rank 0 runs an MPI program, but has not
pyrun: reached pyrun by PMI-1 or PMIx. If it has called MPI_Init, each rank is a world of one.
pyrun: A wrapper (sudo, env -i, a container) must pass on the PMI_* and PMIX_* variables and
pyrun: the descriptor PMI_FD. An MPI library built only for srun or for Cray's PMI cannot be served.
"""


class UnconnectedWatch:
    def __init__(self, part: "Part") -> None:
        self._part = part
        self._uses_mpi = False
        self._timer: asyncio.TimerHandle | None = None
        launch = part.launch
        on_purpose = "pmi" in launch.spec.no_env and "pmix" in launch.spec.no_env
        self._watching = launch.map.size > 1 and 0 in part.ranks and not on_purpose
        if self._watching:
            self._look_later(0, _FIRST_PAUSE)

    def attach(self, rank: "LocalRank", variables: dict[str, str]) -> None:
        pass

    def rank_ended(self, rank: "LocalRank") -> None:
        if rank.rank != 0 or not self._watching:
            return
        if rank.exit and rank.exit.returncode == 0 and not self._part.connected:
            spec = self._part.launch.spec
            program = programs.program_of(spec.apps[0], spec.env)
            if self._uses_mpi or programs.calls_mpi_init(program):
                self._warn()
        self.close()

    def close(self) -> None:
        self._watching = False
        if self._timer:
            self._timer.cancel()

    def _look_later(self, waited: float, pause: float) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(pause, self._look, waited + pause, pause * 1.25)

    def _look(self, waited: float, pause: float) -> None:
        if self._part.connected:
            return
        if pid := self._part.ranks[0].pid:
            self._uses_mpi = self._uses_mpi or any(map(_uses_mpi, _with_descendants(pid)))
        if waited < _PATIENCE:
            self._look_later(waited, pause)
        elif self._uses_mpi:
            self._warn()
            self.close()

    def _warn(self) -> None:
        self._part.say(0, _WARNING.format(size=self._part.launch.map.size).encode())


def _with_descendants(root: int) -> Iterator[int]:
    pids = [root]
    for pid in pids:
        yield pid
        pids += map(int, procfs.read(f"/proc/{pid}/task/{pid}/children").split())
        del pids[_MAX_PROCESSES:]


def _uses_mpi(pid: int) -> bool:
    maps = procfs.read(f"/proc/{pid}/maps")
    # The library alone proves nothing: PyTorch and HDF5 often load it and leave it unused.
    return "/libmpi" in maps and (
        "/mpi4py/MPI." in maps or programs.calls_mpi_init(f"/proc/{pid}/exe")
    )
