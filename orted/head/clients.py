"""The head's side of one client's link. Whatever a client does costs only its own jobs."""

import asyncio
import math
import signal
from typing import TYPE_CHECKING

from pyrun.orted.head.run import Run
from pyrun.protocol import client
from pyrun.protocol.calls import Call, Cancel
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import Link
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.orted.head.head import Head

# A client with a long queue hears of its jobs in batches, which halves what each costs it.
_MANY_JOBS = 256
_HOLD = 0.02
_ROUTINE = (client.Queued, client.Launched, client.Finished)


class Client:
    def __init__(self, head: "Head", link: Link, creator: bool = False) -> None:
        self._head = head
        self.link = link
        self._creator = creator
        self._runs: dict[int, Run] = {}
        self._model: JobSpec | None = None
        self._held: list[Record] = []
        self._session = head.exchange.session(link.send)
        link.on_message = self.receive
        link.on_close = self._gone
        head.clients.add(self)

    def receive(self, message: Record) -> None:
        if isinstance(message, client.Submit):
            spec = message.spec
            if self._model and spec.env == self._model.env:  # A long queue keeps one copy.
                spec = spec.replace(env=self._model.env)
            self._model = spec.replace(ship=[])
            self._submit(message.ticket, spec)
        elif isinstance(message, client.SubmitAlike):
            if not self._model:
                raise ProtocolError("A client's first submission must be whole.")
            ticket, apps, name, ship = message._values()
            self._submit(ticket, self._model.replace(apps=apps, name=name, ship=ship))
        elif isinstance(message, client.TicketMessage):
            if run := self._runs.get(message.ticket):  # Or it crossed our Finished.
                self._steer(run, message)
        elif isinstance(message, Call | Cancel):
            self._session.receive(message)
        else:
            raise ProtocolError(f"A client cannot send {message._tag}.")

    def _submit(self, ticket: int, spec: JobSpec) -> None:
        times = spec.grace, spec.timeout or 0, spec.stall_timeout or 0
        if spec.warning and not (0 < spec.warning[0] < signal.NSIG and spec.warning[1] >= 0):
            raise ProtocolError("A submission has an impossible warning.")
        if ticket in self._runs or not all(0 <= each < math.inf for each in times):
            raise ProtocolError("A submission has a ticket that is in use, or an impossible time.")
        run = self._runs[ticket] = Run(self._head, ticket, spec, self._tell)
        self._head.admit(run)

    def _steer(self, run: Run, message: client.TicketMessage) -> None:
        match message:
            case client.Written(_, job, size):
                run.streams.written(job, size)
            case client.Input(_, data):
                run.streams.input(data)
            case client.Forward(_, number) if 0 < number < signal.NSIG:
                run.forward(number)
            case client.Interrupt(_, number) if 0 < number < signal.NSIG:
                run.interrupt(number)
            case _:
                raise ProtocolError(f"A client cannot send this {message._tag}.")

    def _tell(self, message: Record) -> None:
        if isinstance(message, client.Finished):
            del self._runs[message.ticket]
        self._held.append(message)
        if len(self._runs) < _MANY_JOBS or not isinstance(message, _ROUTINE):
            self._send_held()
        elif len(self._held) == 1:
            asyncio.get_running_loop().call_later(_HOLD, self._send_held)

    def _send_held(self) -> None:
        held, self._held = self._held, []
        for message in held:
            self.link.send(message)

    def _gone(self, _reason: str) -> None:
        self._head.clients.discard(self)
        self._session.close()
        for run in self._runs.values():
            run.streams.orphan()
        # The latest first, or the end of each would start the next that waits.
        for run in reversed(list(self._runs.values())):
            run.interrupt(signal.SIGTERM, "Its client is gone.")
        if self._creator:
            self._head.creator_gone()
