"""The daemon's side of a PMIx server: it admits ranks, and serves the calls of libpmix's host."""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable
from functools import partial

from pyrun.orted.inside import cleanup
from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.dialects import WireupJob
from pyrun.orted.wireup.loopback import peer_of
from pyrun.orted.wireup.pmix.discovery import find_library
from pyrun.orted.wireup.pmix.greeting import with_ids
from pyrun.orted.wireup.pmix.host_process import HostProcess, spare
from pyrun.orted.wireup.pmix.relay import relay
from pyrun.protocol import pmix
from pyrun.protocol.calls import HEAD, Call, Refusal, Reply
from pyrun.protocol.errors import REFUSED, DisconnectedError, NotFoundError
from pyrun.protocol.record import Record
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import encode

_REMEDY = "Name a libpmix that works with --pmix-library."
_PATIENCE = 60.0  # Seconds, for a connection's first words.
_MAX_GREETING = 4096
_MAX_REMEMBERED = 256  # Messages, so as to show only once those that every rank logs.


class PmixServer:
    def __init__(self, local_jobs: dict[int, WireupJob], folder: str, scope: Scope) -> None:
        self._scope = scope
        self._local_jobs = local_jobs  # The family's own, kept up to date by it.
        self._daemon = next(iter(local_jobs.values())).daemon
        self._folder = folder
        self._host: HostProcess | None = None
        self._library = ""
        self._socket_path = ""
        self._serving = False
        self._gone = asyncio.Event()
        self._early: list[Callable[[], object]] = []  # What waits for the host to serve.
        self._forwarded: dict[int, tuple[int, Callable[[], None]]] = {}  # Job and cancel, by call.
        self._fetches: dict[int, Incoming] = {}
        self._numbers = itertools.count(1)
        self._logged: set[str] = set()

    # From the family.

    def accept(self, listener: int) -> bool:
        """Take one connection. Returns False if there is no use in taking more."""
        try:
            with socket.socket(fileno=os.dup(listener)) as port:
                connection, _ = port.accept()
            if (peer := peer_of(connection)) and peer.uid == os.geteuid():
                self._scope.create_task(self._admit(connection, peer.inode))
            else:
                connection.close()
        except (BlockingIOError, ConnectionError):
            return True
        except OSError as error:
            self._cannot_take(error)
            return False
        return True

    async def _admit(self, connection: socket.socket, inode: int) -> None:
        """A container may have our user id and our loopback, but lacks the job's random name.

        Every version of libpmix begins by sending that name, in one write.
        """
        try:
            connection.setblocking(False)
            async with asyncio.timeout(_PATIENCE):
                greeting = await asyncio.get_running_loop().sock_recv(connection, _MAX_GREETING)
        except OSError:
            greeting = b""
        names = (encode(local_job.launch.name) + b"\0" for local_job in self._local_jobs.values())
        if self._gone.is_set() or not any(name in greeting for name in names):
            connection.close()
            return
        try:
            if self._host is None:
                self._start(inode)
        except OSError as error:
            connection.close()
            self._cannot_take(error)
            return
        greeting = with_ids(greeting, os.geteuid(), os.getegid())
        self._when_serving(
            lambda: self._scope.create_task(relay(connection, greeting, self._socket_path))
        )

    def _cannot_take(self, error: OSError) -> None:
        self._fail(f"The PMIx server cannot take a rank's connection: {error.strerror}.")

    def add(self, local_job: WireupJob) -> None:
        if self._gone.is_set():
            local_job.fail("node", REFUSED, None, "The PMIx server of the job's parent has ended.")
        else:
            self._tell(pmix.AddJob(_namespace(local_job)))

    def remove(self, local_job: WireupJob) -> None:
        for number, (job, cancel) in list(self._forwarded.items()):
            if job == local_job.job:
                cancel()
                self._answer(number, refusal=Refusal.of(DisconnectedError("The job has ended.")))
        for number, call in list(self._fetches.items()):
            if call.job == local_job.job:
                self._fetches.pop(number).refuse(NotFoundError("The rank's job has ended."))
        if self._host and not self._gone.is_set():
            self._host.send(pmix.DropJob(local_job.launch.name))
            if len(self._local_jobs) == 1:
                self._host.expect_end()

    # From other daemons.

    def fetch(self, request: pmix.FetchData, call: Incoming) -> None:
        number = next(self._numbers)
        self._fetches[number] = call
        self._when_serving(partial(self._tell, Call(number, request)))

    # The host's life.

    def _start(self, client: int) -> None:
        local_jobs = list(self._local_jobs.values())
        shepherds = [pid for local_job in local_jobs if (pid := local_job.shepherd_pid)]
        library = find_library(shepherds, client, local_jobs[0].launch.spec.pmix_library)
        self._library = path = library.path
        if library.container:
            self._library += " of the ranks' container"
            path = f"{library.copy}/{os.path.basename(path)}"
            local_jobs[0].remove_at_end([library.copy])

        def ended(how: str) -> None:
            cleanup.remove(library.copy)
            self._host_ended(how)
            spare.renew(library)

        self._host = HostProcess(
            library, self._scope.guard(self._receive), self._scope.guard(ended)
        )
        if spare.close not in self._daemon.on_leave:
            self._daemon.on_leave.append(spare.close)
        self._daemon.on_leave.append(self._gone.wait)
        jobs = list(map(_namespace, local_jobs))
        self._host.send(pmix.Serve(path, self._daemon.name, self._folder, jobs, library.copy))

    def _when_serving(self, action: Callable[[], object]) -> None:
        if self._serving:
            action()
        else:
            self._early.append(action)

    def _host_ended(self, how: str) -> None:
        cleanup.remove(self._folder)
        self._gone.set()
        self._daemon.on_leave.remove(self._gone.wait)
        if self._serving:
            self._fail(f"The PMIx server, which ran {self._library}, was lost. {how}")
        else:
            self._fail(f"The PMIx server cannot run {self._library}. {how}", _REMEDY)

    def _fail(self, cause: str, remedy: str = "") -> None:
        for local_job in self._local_jobs.values():
            if not local_job.ended:
                local_job.fail("node", REFUSED, None, cause.rstrip(), remedy)

    # From the host.

    def _receive(self, message: Record) -> None:
        match message:
            case pmix.Serving(descriptor) if self._host:
                self._socket_path = f"/proc/{self._host.pid}/fd/{descriptor}"
                self._serving = True
                while self._early:
                    self._early.pop(0)()
            case Reply(number, value, refusal) if call := self._fetches.pop(number, None):
                if refusal:
                    call.refuse(refusal.error())
                else:
                    call.reply(value)
            case Call(_, pmix.FetchData() as request):
                self._forward(message, request.node)
            case Call(_, _, int(job)) if job in self._local_jobs:
                self._serve(self._local_jobs[job], message)
            case Call(number):
                self._answer(number, refusal=Refusal.of(DisconnectedError("The job has ended.")))

    def _serve(self, local_job: WireupJob, call: Call) -> None:
        match call.request, call.rank:
            case pmix.Connected(), int(rank):
                local_job.ranks[rank].connected = local_job.ranks[rank].in_mpi = True
                local_job.collectives.announce("MPI_Init", rank)
                local_job.collectives.pooled.add("an MPI barrier")
            case pmix.Finalized(), int(rank):
                local_job.ranks[rank].in_mpi = False
                self._answer(call.id)
            case pmix.Abort(status, message), int(rank):
                # Open MPI says N/A when it has no message.
                local_job.abort(rank, status, "" if message == "N/A" else message)
                self._answer(call.id)
            case pmix.Log(text), int(rank):
                self._log(local_job, rank, text)
                self._answer(call.id)
            case pmix.Fence(data), _:
                local_job.collectives.enter_all(
                    "an MPI barrier", data, partial(self._fenced, call.id)
                )
            case _:
                self._forward(call, HEAD)

    def _forward(self, call: Call, target: str) -> None:
        def on_reply(reply: Reply) -> None:
            local_job = self._local_jobs.get(call.job or 0)
            if reply.refusal and local_job and (verb := _worth_explaining(call.request)):
                rank = next(iter(local_job.ranks)) if call.rank is None else call.rank
                self._log(local_job, rank, f"pyrun: cannot {verb}. {reply.refusal.error()}")
            self._answer(call.id, reply.value, reply.refusal)

        start = self._daemon.exchange.start
        cancel = start(
            target, call.request, self._scope.guard(on_reply), job=call.job, rank=call.rank
        )
        self._forwarded[call.id] = call.job or 0, cancel

    def _fenced(self, number: int, data: bytes) -> None:
        self._answer(number, pmix.Data(data))

    def _log(self, local_job: WireupJob, rank: int, text: str) -> None:
        if text not in self._logged:
            if len(self._logged) < _MAX_REMEMBERED:
                self._logged.add(text)
            local_job.say(rank, encode(text.removesuffix("\n")) + b"\n")

    def _answer(
        self, number: int, value: Record | None = None, refusal: Refusal | None = None
    ) -> None:
        self._forwarded.pop(number, None)
        if number:
            self._tell(Reply(number, value, refusal))

    def _tell(self, message: Record) -> None:
        if self._host:
            self._host.send(message)


def _worth_explaining(request: Record) -> str | None:
    """PMIx gives a rank only a code, which for these says too little."""
    if isinstance(request, pmix.Gather) and request.operation == "connect":
        return "connect"
    return "spawn" if isinstance(request, Spawn) else None


def _namespace(local_job: WireupJob) -> pmix.Namespace:
    launch = local_job.launch
    programs = [(" ".join(app.argv), app.cwd) for app in local_job.command.apps]
    return pmix.Namespace(
        launch.name, launch.job, launch.map, launch.universe_size, launch.attempt, programs
    )
