"""Carries out what the engines of PMI-1 and PMI-2 decide, for one job on one node."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from pyrun.orted.inside import cleanup
from pyrun.orted.wireup.dialects import WireupJob
from pyrun.orted.wireup.pmi import core, segments
from pyrun.orted.wireup.pmi.engine import Engine
from pyrun.orted.wireup.pmi.engine2 import Engine2
from pyrun.orted.wireup.pmi.wire import PmiCommand, Request
from pyrun.orted.wireup.pmi.wire2 import Pmi2Command, StreamParser
from pyrun.protocol.calls import HEAD, Reply
from pyrun.protocol.errors import REFUSED, ProtocolError, PyrunError
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import encode

_REMEDY = "Leave PMI_FD and PMI_PORT to the MPI library."
_PUTS = ("put", "kvs-put", "info-putnodeattr")


class PmiSockets(Protocol):
    def write(self, rank: int, data: bytes) -> bool: ...

    def hang_up(self, rank: int) -> None: ...


class PmiServer:
    def __init__(self, local_job: WireupJob, sockets: PmiSockets) -> None:
        self._local_job = local_job
        self._sockets = sockets
        self._core = core.Core(local_job.launch)
        self._engine, self._engine2 = Engine(self._core), Engine2(self._core)
        self._parsers: dict[int, StreamParser] = defaultdict(StreamParser)
        self._cancels: dict[int, Callable[[], None]] = {}  # For the calls that are open.
        self._numbers = itertools.count()
        self._segments: list[str] = []
        self._note_segments(segments.of_job(local_job.launch.name))

    def receive(self, rank: int, data: bytes) -> None:
        try:
            for request in self._parsers[rank].feed(data):
                self._serve(rank, request)
        except PyrunError as error:
            self._refuse(rank, error)

    def resume(self, rank: int, parser: StreamParser, request: Request) -> None:
        """Go on with a new connection of the rank's, of which that much has been read."""
        self._parsers[rank] = parser
        self._serve(rank, request)

    def close(self) -> None:
        for cancel in list(self._cancels.values()):
            cancel()
        for start in self._segments:  # In case it was the shepherd that was killed.
            cleanup.remove_all(start)

    def _serve(self, rank: int, request: Request) -> None:
        if isinstance(request, PmiCommand) and request.name in _PUTS:
            self._note_segments(segments.named_by(request.text("value")))
        if isinstance(request, Pmi2Command):
            self._act(rank, self._engine2.handle(rank, request))
        else:
            self._act(rank, self._engine.handle(rank, request))
        self._note_state(rank)

    def _act(self, rank: int, action: core.Action) -> None:
        match action:
            case core.Answer(data, others):
                for receiver, each in [(rank, data), *others]:
                    self._send(receiver, each)
            case core.EnterBarrier(kind, data, answer):
                self._local_job.collectives.enter(
                    kind, rank, data, lambda shared: self._send(rank, answer(shared))
                )
            case core.AskHead():
                self._ask_head(rank, action)
            case core.AbortJob(status, message):
                self._local_job.abort(rank, status, message)
                if self._local_job.ranks[rank].foretold:
                    # It ignores SIGTERM by now, and MPICH would wait to be killed.
                    self._sockets.hang_up(rank)

    def _note_segments(self, starts: list[str]) -> None:
        self._segments += starts
        self._local_job.remove_at_end(starts)

    def _note_state(self, rank: int) -> None:
        local = self._local_job.ranks[rank]
        local.in_mpi = rank in self._core.initialized
        if local.in_mpi:
            local.connected = True
            self._local_job.collectives.announce("MPI_Init", rank)

    def _ask_head(self, rank: int, ask: core.AskHead) -> None:
        number, answered = next(self._numbers), False

        def on_reply(reply: Reply) -> None:
            nonlocal answered
            answered = True
            self._cancels.pop(number, None)
            if reply.refusal and isinstance(ask.request, Spawn):  # PMI has no room for the reason.
                self._local_job.say(rank, encode(f"pyrun: cannot spawn. {reply.refusal.error()}\n"))
            self._send(rank, ask.answer(reply))

        cancel = self._local_job.daemon.exchange.start(
            HEAD,
            ask.request,
            self._local_job.scope.guard(on_reply),
            job=self._local_job.job,
            rank=rank,
        )
        if not answered:
            self._cancels[number] = cancel

    def _send(self, rank: int, data: bytes) -> None:
        if data and not self._sockets.write(rank, data):
            self._refuse(rank, ProtocolError("It does not read the answers to its PMI requests."))

    def _refuse(self, rank: int, error: PyrunError) -> None:
        self._sockets.hang_up(rank)
        self._local_job.fail("abort", REFUSED, rank, error.message, _REMEDY)
