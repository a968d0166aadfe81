"""Admits ranks to a node daemon, and hands each call to its job here, or to the head."""

import socket
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from pyrun.orted.running import background
from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.python.job import JobCalls
from pyrun.orted.wireup.python.relay import relay
from pyrun.orted.wireup.python.wakefulness import Wakefulness
from pyrun.protocol import local, names, rank, registry, services
from pyrun.protocol.admission import Password
from pyrun.protocol.calls import HEAD, Call, Cancel
from pyrun.protocol.errors import AccessError, DisconnectedError, ProtocolError
from pyrun.protocol.link import StreamLink, attach
from pyrun.protocol.record import Record
from pyrun.protocol.text import encode

if TYPE_CHECKING:
    from pyrun.orted.wireup.python.interfaces import ServingNode

_FOR_THE_JOB: dict[type[Record], Callable[[JobCalls, Any, Incoming], None]] = {
    rank.GetAttributes: JobCalls.attributes,
    rank.Put: JobCalls.put,
    rank.Get: JobCalls.get,
    rank.Meet: JobCalls.meet,
    rank.Send: JobCalls.send,
    rank.Receive: JobCalls.receive,
    rank.Taken: JobCalls.taken,
    rank.Abort: JobCalls.abort,
}
_FOR_THE_HEAD: list[type[Record]] = [
    *(registry.Execute, registry.Subscribe, registry.Acknowledge, registry.Describe),
    *(registry.AddTrigger, registry.CancelTrigger, registry.WatchTrigger),
    *(names.Publish, names.Lookup, names.Unpublish, names.ListNames),
    services.Spawn,
]


@cache
def _own_topology() -> Record:
    from pyrun.mappers.machine import read_topology

    return read_topology()


class RankServer:
    def __init__(self, daemon: "ServingNode", access: local.RankAccess) -> None:
        self._daemon = daemon
        self._access = access
        self._jobs: dict[int, JobCalls] = {}
        self._wakefulness = Wakefulness()
        exchange = daemon.exchange
        for kind, method in _FOR_THE_JOB.items():
            exchange.handle(kind, partial(self._to_job, method))
        for kind in _FOR_THE_HEAD:
            exchange.handle(kind, self._to_head)
        exchange.handle(rank.AwaitExit, self._await_exit)
        exchange.handle(rank.GetTopology, self._topology)

    def rank_ended(self, job: int, number: int) -> None:
        if job in self._jobs:
            self._jobs[job].rank_ended(number)

    def forget(self, job: int) -> None:
        if job in self._jobs:
            self._jobs.pop(job).close()

    def admit(self, connection: socket.socket) -> None:
        if local.is_ours(connection):
            background(attach(self._new_link(), connection))
        else:
            connection.close()

    def _new_link(self) -> StreamLink:
        link = StreamLink("a rank")
        link.distrust()
        link.on_message = partial(self._check, link)
        return link

    def _check(self, link: StreamLink, first: Record) -> None:
        if not (isinstance(first, Password) and self._access.admits(encode(first.text))):
            raise AccessError("A rank must begin with its daemon's password.")
        link.trust()
        session = self._daemon.exchange.session(link.send)

        def receive(message: Record) -> None:
            if not isinstance(message, Call | Cancel):
                raise ProtocolError("A rank may send only calls.")
            session.receive(message)
            self._wakefulness.called()

        link.on_message = receive
        link.on_close = lambda _: session.close()

    def _job(self, number: int | None) -> JobCalls:
        if number is None or number not in self._daemon.local_jobs:
            raise DisconnectedError(f"Job {number} no longer runs on {self._daemon.name}.")
        if number not in self._jobs:
            self._jobs[number] = JobCalls(self._daemon.local_jobs[number])
        return self._jobs[number]

    def _to_job(
        self, method: Callable[[JobCalls, Any, Incoming], None], request: Record, call: Incoming
    ) -> None:
        method(self._job(call.job), request, call)

    def _to_head(self, request: Record, call: Incoming) -> None:
        self._job(call.job).caller(call)
        if head := self._daemon.head_exchange:
            head.serve(request, call)  # Through the tree, registry calls are a quarter slower.
        else:
            relay(self._daemon.exchange, HEAD, request, call)

    def _await_exit(self, request: rank.AwaitExit, call: Incoming) -> None:
        self._job(request.job).await_exit(request.rank, call)

    def _topology(self, request: rank.GetTopology, call: Incoming) -> None:
        call.reply(_own_topology())
