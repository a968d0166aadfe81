"""Gives ranks the address of a PMIx server, which is started only when one of them connects.

A job shares its server with the jobs that it spawns on the same node: only so does libpmix tell
the ranks of one that those of the other are their neighbours.
"""

import _socket
import asyncio
import os
import socket
from typing import TYPE_CHECKING

from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.dialects import WireupJob, WireupNode, WireupRank
from pyrun.orted.wireup.fabric import JOB_KEY, job_key
from pyrun.orted.wireup.pmix import SERVER_NAMESPACE
from pyrun.protocol.errors import NotFoundError

if TYPE_CHECKING:
    from pyrun.orted.wireup.pmix.server import PmixServer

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
        self.local_jobs: dict[int, WireupJob] = {}
        self.folder = f"{_SHARED_MEMORY}/{_FOLDER_PREFIX}{os.urandom(8).hex()}"  # Not made yet.
        self._scope = Scope(self._fail_all)
        self._server: PmixServer | None = None
        self._listener = _socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._listener.bind(("127.0.0.1", 0))
        except OSError:
            self._listener.close()
            raise
        self._listener.listen(socket.SOMAXCONN)
        self.uri = f"{SERVER_NAMESPACE}.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        self._scope.add_reader(self._listener.fileno(), self._accept)

    @property
    def in_use(self) -> bool:
        return self._server is not None

    def server(self) -> "PmixServer":
        if self._server is None:
            from pyrun.orted.wireup.pmix.server import PmixServer

            self._server = PmixServer(self.local_jobs, self.folder, self._scope)
        return self._server

    def add(self, local_job: WireupJob) -> None:
        self.local_jobs[local_job.job] = local_job
        if self._server:
            self._server.add(local_job)

    def remove(self, local_job: WireupJob) -> None:
        if self._server:
            local_job.scope.run(self._server.remove, local_job)
        del self.local_jobs[local_job.job]
        if not self.local_jobs:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()

    def _fail_all(self, error: Exception) -> None:
        for local_job in self.local_jobs.values():
            local_job.scope.fail(error)

    def _accept(self) -> None:
        if not self.server().accept(self._listener.fileno()):
            asyncio.get_running_loop().remove_reader(self._listener.fileno())


class PmixDialect:
    def __init__(self, local_job: WireupJob) -> None:
        self._local_job = local_job
        self._variables: dict[str, str] = {}
        self._job_key: dict[str, str] = {}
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
        self._variables = dict.fromkeys(_URI_NAMES, self.family.uri)
        self._job_key = job_key(launch.name, local_job.command.env)
        if not _user_places_shared_memory(local_job):
            self._variables |= dict.fromkeys(
                _BACKING_NAMES, f"{self.family.folder}/{local_job.job}"
            )

    def attach(self, rank: WireupRank, variables: dict[str, str]) -> None:
        if self.family:
            variables |= self._variables | _prefix(self._local_job, rank.seat.app)
            if JOB_KEY not in self._local_job.command.apps[rank.seat.app].env:
                variables |= self._job_key

    def rank_ended(self, rank: WireupRank) -> None:
        """A rank waits for the answer to its last words, so we have them already."""

    def close(self) -> None:
        if self.family:
            self.family.remove(self._local_job)


def family_of(local_job: WireupJob) -> Family | None:
    return next((each.family for each in local_job.dialects if isinstance(each, PmixDialect)), None)


def _prefix(local_job: WireupJob, app: int) -> dict[str, str]:
    """Open MPI's wheels are built for another place. Their own mpiexec tells them where they are;
    untold, they cannot find the text of any error message."""
    command = local_job.command
    if "OPAL_PREFIX" in command.apps[app].env or "OPAL_PREFIX" in command.env:
        return {}
    prefix = local_job.programs[app].open_mpi_wheel
    return {"OPAL_PREFIX": prefix} if prefix else {}


def _user_places_shared_memory(local_job: WireupJob) -> bool:
    command = local_job.command
    return any(name in _BACKING_NAMES for name in local_job.launch.spec.in_files) or any(
        _FOLDER_PREFIX not in env[name]  # Else it comes from a pyrun around this one.
        for env in (command.env, *(app.env for app in command.apps))
        for name in _BACKING_NAMES
        if name in env
    )


def install(daemon: WireupNode) -> None:
    """Serve other nodes' requests for the data of ranks here."""
    from pyrun.protocol.pmix import FetchData

    def fetch(request: FetchData, call: Incoming) -> None:
        local_job = daemon.local_jobs.get(call.job or 0)
        family = (
            family_of(local_job) if local_job and local_job.launch.name == request.proc[0] else None
        )
        if family is None:
            raise NotFoundError("The rank's job has ended.")
        family.server().fetch(request, call)

    daemon.exchange.handle(FetchData, fetch)
