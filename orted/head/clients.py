"""The head's side of one client's link. Whatever a client does costs only its own jobs."""

import asyncio
import math
import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.running import background
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol import client
from pyrun.protocol.calls import Call, Cancel
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import Link
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.orted.head.sweeps.sweeper import Sweeper
    from pyrun.protocol.sweeps import Begin, Sweep

_WINDOW = 1 << 23  # With more bytes than this unread, a client has no further job started.
# A client with a long queue hears of its jobs in batches. Waking it for each slows them by a tenth.
_MANY_JOBS = 256
_HOLD = 0.02
_ROUTINE = (client.Queued, client.Launched, client.Finished)


class Submitter(Protocol):
    def __call__(
        self, spec: JobSpec, owner: Callable[[Record], None], may_start: Callable[[], bool], /
    ) -> JobDriver: ...


class Client:
    def __init__(
        self,
        link: Link,
        exchange: Exchange,
        submit: Submitter,
        begin_sweep: Callable[["Sweep", Callable[[Record], None], Callable[[], bool]], "Sweeper"],
        resume: Callable[[], None],
        on_gone: Callable[[], None],
    ) -> None:
        """`resume` is called when its jobs may start again."""
        self._link = link
        self._new_job, self._resume, self._on_gone = submit, resume, on_gone
        self._begin_sweep = begin_sweep
        self._jobs: dict[int, JobDriver | Sweeper] = {}  # By ticket.
        self._model: JobSpec | None = None
        self._held: list[Record] = []
        self._stalled: asyncio.Task[None] | None = None
        self._session = exchange.session(link.send)
        link.on_message = self.receive
        link.on_close = self._gone

    def receive(self, message: Record) -> None:
        if isinstance(message, client.Submit):
            spec = message.spec
            if self._model and spec.env == self._model.env:  # A long queue keeps one copy.
                spec = spec.replace(env=self._model.env)
            if message.is_model:
                self._model = spec.replace(ship=[])
            self._submit(message.ticket, spec)
        elif isinstance(message, client.SubmitAlike):
            if not self._model:
                raise ProtocolError("A client's first submission must be whole.")
            ticket, apps, name, ship = message._values()
            self._submit(ticket, self._model.replace(apps=apps, name=name, ship=ship))
        elif message._tag == "sweeps.Begin":  # By name: a plain run does not load that module.
            begin = cast("Begin", message)
            self._check(begin.ticket, begin.sweep.spec)
            tell = partial(self._tell, begin.ticket)
            self._jobs[begin.ticket] = self._begin_sweep(begin.sweep, tell, self._may_start)
        elif isinstance(message, client.TicketMessage):
            if job := self._jobs.get(message.ticket):  # Or it crossed our Finished.
                _steer(job, message)
        elif isinstance(message, Call | Cancel):
            self._session.receive(message)
        else:
            raise ProtocolError(f"A client cannot send {message._tag}.")

    def _check(self, ticket: int, spec: JobSpec) -> None:
        times = spec.grace, spec.timeout or 0, spec.stall_timeout or 0, spec.attach_timeout
        if spec.warning and not (0 < spec.warning[0] < signal.NSIG and spec.warning[1] >= 0):
            raise ProtocolError("A submission has an impossible warning.")
        if ticket in self._jobs or not all(0 <= each < math.inf for each in times):
            raise ProtocolError("A submission has a ticket that is in use, or an impossible time.")

    def _submit(self, ticket: int, spec: JobSpec) -> None:
        self._check(ticket, spec)
        job = self._new_job(spec, partial(self._tell, ticket), self._may_start)
        if not job.finished:  # It may have been refused at once.
            self._jobs[ticket] = job

    def _may_start(self) -> bool:
        return self._stalled is None

    def _tell(self, ticket: int, message: Record) -> None:
        if isinstance(message, client.TicketMessage):
            message = type(message)(ticket, *message._values()[1:])
        if isinstance(message, client.Finished):
            self._jobs.pop(ticket, None)
        self._held.append(message)
        if len(self._jobs) < _MANY_JOBS or not isinstance(message, _ROUTINE):
            self._send_held()
        elif len(self._held) == 1:
            asyncio.get_running_loop().call_later(_HOLD, self._send_held)

    def _send_held(self) -> None:
        held, self._held = self._held, []
        for message in held:
            self._link.send(message)
        if not self._stalled and self._link.backlog > _WINDOW:
            self._stalled = background(self._catch_up())

    async def _catch_up(self) -> None:
        await self._link.drained()
        self._stalled = None
        self._resume()

    def _gone(self, _reason: str) -> None:
        if self._stalled:
            self._stalled.cancel()
        for job in list(self._jobs.values()):
            job.orphan()
            job.interrupt(signal.SIGTERM, "Its client is gone.")
        self._on_gone()
        self._session.close()


def _steer(job: "JobDriver | Sweeper", message: client.TicketMessage) -> None:
    match message:
        case client.Written(_, number, size) if isinstance(job, JobDriver):
            job.written(number, size)
        case client.Input(_, data) if isinstance(job, JobDriver):
            job.input(data)
        case _ if message._tag.startswith("ship.") and isinstance(job, JobDriver):
            job.transfer(message)
        case client.Forward(_, number) if 0 < number < signal.NSIG:
            job.forward(number)
        case client.Interrupt(_, number) if 0 < number < signal.NSIG:
            job.interrupt(number)
        case _:
            raise ProtocolError(f"A client cannot send this {message._tag}.")
