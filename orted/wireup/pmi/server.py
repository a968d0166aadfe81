"""Carries out what the PMI-1 engine decides, for one job on one node."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from pyrun.orted.inside import cleanup
from pyrun.orted.wireup.dialects import WireupJob
from pyrun.orted.wireup.pmi import engine, segments
from pyrun.orted.wireup.pmi.wire import Parser, PmiCommand
from pyrun.protocol.calls import HEAD, Reply
from pyrun.protocol.errors import REFUSED, ProtocolError, PyrunError
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import encode

_REMEDY = "Leave PMI_FD to the MPI library, and do not make that use another version of PMI."


class PmiSockets(Protocol):
    def write(self, rank: int, data: bytes) -> bool: ...

    def hang_up(self, rank: int) -> None: ...


class PmiServer:
    def __init__(self, local_job: WireupJob, sockets: PmiSockets) -> None:
        self._local_job = local_job
        self._sockets = sockets
        self._engine = engine.Engine(local_job.launch)
        self._parsers: dict[int, Parser] = defaultdict(Parser)
        self._cancels: dict[int, Callable[[], None]] = {}  # A rank has one call open at most.
        self._segments: list[str] = []
        self._note_segments(segments.of_job(local_job.launch.name))

    def receive(self, rank: int, data: bytes) -> None:
        try:
            for request in self._parsers[rank].feed(data):
                if isinstance(request, PmiCommand) and request.name == "put":
                    self._note_segments(segments.named_by(request.text("value")))
                self._act(rank, self._engine.handle(rank, request))
                self._note_state(rank)
        except PyrunError as error:
            self._refuse(rank, error)

    def close(self) -> None:
        for cancel in self._cancels.values():
            cancel()
        for start in self._segments:  # In case it was the shepherd that was killed.
            cleanup.remove_all(start)

    def _act(self, rank: int, action: engine.Action) -> None:
        match action:
            case engine.SendLine(line):
                self._send(rank, line)
            case engine.EnterBarrier(data):
                self._local_job.collectives.enter(
                    "an MPI barrier",
                    rank,
                    data,
                    lambda shared: self._send(rank, self._engine.release(shared)),
                )
            case engine.AskHead():
                self._ask_head(rank, action)
            case engine.AbortJob(status, message):
                self._local_job.abort(rank, status, message)
                if self._local_job.ranks[rank].foretold:
                    # It ignores SIGTERM by now, and MPICH would wait to be killed.
                    self._sockets.hang_up(rank)

    def _note_segments(self, starts: list[str]) -> None:
        self._segments += starts
        self._local_job.remove_at_end(starts)

    def _note_state(self, rank: int) -> None:
        local = self._local_job.ranks[rank]
        local.in_mpi = rank in self._engine.initialized
        if local.in_mpi:
            local.connected = True
            self._local_job.collectives.announce("MPI_Init", rank)

    def _ask_head(self, rank: int, ask: engine.AskHead) -> None:
        def on_reply(reply: Reply) -> None:
            if reply.refusal and isinstance(ask.request, Spawn):  # PMI has no room for the reason.
                self._local_job.say(rank, encode(f"pyrun: cannot spawn. {reply.refusal.error()}\n"))
            self._send(rank, engine.answer_from_head(ask.answer, reply))

        self._cancels[rank] = self._local_job.daemon.exchange.start(
            HEAD,
            ask.request,
            self._local_job.scope.guard(on_reply),
            job=self._local_job.job,
            rank=rank,
        )

    def _send(self, rank: int, line: bytes) -> None:
        if not self._sockets.write(rank, line):
            self._refuse(rank, ProtocolError("It does not read the answers to its PMI requests."))

    def _refuse(self, rank: int, error: PyrunError) -> None:
        self._sockets.hang_up(rank)
        self._local_job.fail("abort", REFUSED, rank, error.message, _REMEDY)
