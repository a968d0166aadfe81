"""Gives ranks the address of a PMIx server, which is started only when one of them connects.

A job shares its server with the jobs that it spawns on the same node: only so does libpmix tell
the ranks of one that those of the other are their neighbours.
"""

import _socket
import asyncio
import os
import socket
from typing import TYPE_CHECKING

from pyrun.orted.system import programs
from pyrun.orted.wireup.pmix import SERVER_NAMESPACE
from pyrun.protocol.job import App

if TYPE_CHECKING:
    from pyrun.orted.node.local_job import LocalJob, LocalRank
    from pyrun.orted.wireup.pmix.server import Server

_URI_NAMES = [f"PMIX_SERVER_URI{version}" for version in ("2", "21", "3", "4", "41")]
# Open MPI's shared memory goes into our folder, where nothing can be overlooked at the end.
_BACKING_NAMES = [
    f"OMPI_MCA_{component}_backing_directory"
    for component in ("btl_vader", "btl_sm", "osc_sm", "osc_rdma")
]
_FOLDER_PREFIX = "pyrun-pmix-"
_SHARED_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"


class Family:
    """The jobs that share a server, and the port on which they reach it."""

    def __init__(self) -> None:
        self.local_jobs: dict[int, LocalJob] = {}
        self.folder = f"{_SHARED_MEMORY}/{_FOLDER_PREFIX}{os.urandom(8).hex()}"  # Not made yet.
        self._server: Server | None = None
        self._listener = _socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._listener.bind(("127.0.0.1", 0))
        except OSError:
            self._listener.close()
            raise
        self._listener.listen(socket.SOMAXCONN)
        self.uri = f"{SERVER_NAMESPACE}.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    @property
    def in_use(self) -> bool:
        return self._server is not None

    def server(self) -> "Server":
        if self._server is None:
            from pyrun.orted.wireup.pmix.server import Server

            self._server = Server(self.local_jobs, self.folder)
        return self._server

    def add(self, local_job: "LocalJob") -> None:
        self.local_jobs[local_job.job] = local_job
        if self._server:
            self._server.add(local_job)

    def remove(self, local_job: "LocalJob") -> None:
        if self._server:
            self._server.remove(local_job)
        del self.local_jobs[local_job.job]
        if not self.local_jobs:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()

    def _accept(self) -> None:
        if not self.server().accept(self._listener.fileno()):
            asyncio.get_running_loop().remove_reader(self._listener.fileno())


class PmixDialect:
    def __init__(self, local_job: "LocalJob") -> None:
        self._local_job = local_job
        self._variables: list[dict[str, str]] = [{} for _ in local_job.launch.spec.apps]
        self.family: Family | None = None
        launch = local_job.launch
        if "pmix" in launch.spec.no_env:
            return
        parent = None if launch.parent is None else local_job.daemon.local_jobs.get(launch.parent)
        try:
            self.family = (parent and family_of(parent)) or Family()
        except OSError:
            return  # A container may have no loopback, and most jobs need none.
        self.family.add(local_job)
        common = dict.fromkeys(_URI_NAMES, self.family.uri)
        if not _user_places_shared_memory(local_job):
            common |= dict.fromkeys(_BACKING_NAMES, f"{self.family.folder}/{local_job.job}")
        self._variables = [common | _prefix(app, launch.spec.env) for app in launch.spec.apps]

    def attach(self, rank: "LocalRank", variables: dict[str, str]) -> None:
        variables |= self._variables[rank.seat.app]

    def rank_ended(self, rank: "LocalRank") -> None:
        """A rank waits for the answer to its last words, so we have them already."""

    def close(self) -> None:
        if self.family:
            self.family.remove(self._local_job)


def family_of(local_job: "LocalJob") -> Family | None:
    return next((each.family for each in local_job.dialects if isinstance(each, PmixDialect)), None)


def _prefix(app: App, caller_env: dict[str, str]) -> dict[str, str]:
    """Open MPI's wheels are built for another place. Their own mpiexec tells them where they are;
    untold, they cannot find the text of any error message."""
    if "OPAL_PREFIX" in app.env or "OPAL_PREFIX" in caller_env:
        return {}
    prefix = programs.open_mpi_wheel(programs.program_of(app, caller_env))
    return {"OPAL_PREFIX": prefix} if prefix else {}


def _user_places_shared_memory(local_job: "LocalJob") -> bool:
    spec = local_job.launch.spec
    return any(
        _FOLDER_PREFIX not in env[name]  # Else it comes from a pyrun around this one.
        for env in (spec.env, *(app.env for app in spec.apps))
        for name in _BACKING_NAMES
        if name in env
    )
