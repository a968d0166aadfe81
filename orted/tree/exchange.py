"""Making and serving calls (protocol/calls.py), alike in the head and in each node daemon.

    exchange.handle(Lookup, self._lookup)             # gets (request, call), and answers `call`
    cancel = exchange.start(HEAD, Lookup(...), on_reply, job=job, rank=rank)
    found = await exchange.ask(HEAD, Lookup(...))

A handler answers its call now or later; a PyrunError that it raises is the caller's refusal. One
that is a coroutine function answers with what it returns, and is cancelled with its call. No
request, however wrong, does more than fail its own call.
"""

import asyncio
import itertools
import traceback
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, TypeVar

from pyrun.protocol.calls import HEAD, Call, Cancel, Refusal, Reply, Routed
from pyrun.protocol.errors import DisconnectedError, ProtocolError, PyrunError
from pyrun.protocol.record import Record

R = TypeVar("R", bound=Record)
Handler = Callable[[R, "Incoming"], Awaitable[Record | None] | None]


class Incoming:
    """A call that is being served."""

    def __init__(self, session: "CallSession", call: Call) -> None:
        self.session = session  # One for each client of a head, and for each other daemon.
        self.id, self.job, self.rank = call.id, call.job, call.rank
        self.open = True
        self.on_cancel: Callable[[], object] | None = None  # Also if the caller is gone.

    def reply(self, value: Record | None = None) -> None:
        self._answer(Reply(self.id, value, None, False))

    def stream(self, value: Record | None) -> None:
        """Reply, and keep the call open for more."""
        self._answer(Reply(self.id, value, None, True))

    def refuse(self, error: PyrunError) -> None:
        self._answer(Reply(self.id, None, Refusal.of(error), False))

    def pass_on(self, reply: Reply) -> None:
        """Answer with what another daemon has answered."""
        self._answer(Reply(self.id, reply.value, reply.refusal, reply.more))

    def _answer(self, reply: Reply) -> None:
        if self.open and self.id:
            self.session.send(reply)
        if not reply.more:
            self.open = False
            self.session.calls.pop(self.id, None)

    def _cancel(self) -> None:
        self.open = False
        if self.on_cancel:
            self.on_cancel()

    def _failed(self, error: BaseException) -> None:
        if not isinstance(error, PyrunError):
            traceback.print_exception(error)
            error = PyrunError(
                f"A bug in pyrun failed the request: {error!r}.", "Please report it."
            )
        self.refuse(error)


class CallSession:
    """The calls that one caller has open here."""

    def __init__(self, exchange: "Exchange", send: Callable[[Reply], None]) -> None:
        self._exchange = exchange
        self.send = send
        self.calls: dict[int, Incoming] = {}
        self.on_close: list[Callable[[], object]] = []

    def receive(self, message: Call | Cancel) -> None:
        if earlier := self.calls.pop(message.id, None):
            earlier._cancel()
        if isinstance(message, Call):
            call = Incoming(self, message)
            if call.id:
                self.calls[call.id] = call
            self._exchange.serve(message.request, call)

    def close(self) -> None:
        while self.calls:
            self.calls.popitem()[1]._cancel()
        while self.on_close:
            self.on_close.pop()()


class Exchange:
    def __init__(
        self, address: str, route: Callable[[Routed], None], load: Callable[[str], None]
    ) -> None:
        """`load` gets the protocol module ("registry") of a request that has no handler yet."""
        self.address = address
        self._route = route
        self._load = load
        self._handlers: dict[type, Handler[Any]] = {}
        self._ids = itertools.count(1)
        self._outgoing: dict[int, tuple[str, Callable[[Reply], None]]] = {}
        self._sessions: dict[str, CallSession] = {}
        self._tasks: set[asyncio.Future[Record | None]] = set()

    def handle(self, kind: type[R], handler: Handler[R]) -> None:
        self._handlers[kind] = handler

    def session(self, send: Callable[[Reply], None]) -> CallSession:
        """For a caller with a link of its own to us. Close the session when the link closes."""
        return CallSession(self, send)

    def start(
        self,
        target: str,
        request: Record,
        on_reply: Callable[[Reply], None] | None = None,
        *,
        job: int | None = None,
        rank: int | None = None,
    ) -> Callable[[], None]:
        """Begin a call, and return what cancels it. With no `on_reply`, none is sent."""
        number = 0
        if on_reply:
            number = next(self._ids)
            self._outgoing[number] = target, on_reply
        self._send(target, Call(number, request, job, rank))
        return partial(self._cancel, number)

    async def ask(
        self, target: str, request: Record, *, job: int | None = None, rank: int | None = None
    ) -> Any:
        """The value of a call's one reply; a refusal is raised."""
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

        def arrive(reply: Reply) -> None:
            if not answer.done():
                answer.set_result(reply)

        cancel = self.start(target, request, arrive, job=job, rank=rank)
        try:
            reply = await answer
        finally:
            cancel()
        if reply.refusal:
            raise reply.refusal.error()
        return reply.value

    def receive(self, routed: Routed) -> None:
        message, source = routed.message, routed.source
        if isinstance(message, Reply):
            if waiting := self._outgoing.get(message.id):
                if not message.more:
                    del self._outgoing[message.id]
                waiting[1](message)
            return
        if source not in self._sessions:
            self._sessions[source] = CallSession(self, partial(self._send, source))
        self._sessions[source].receive(message)

    def lose(self, addresses: Collection[str] | None = None) -> None:
        """These daemons, or all, are gone: end the calls to and from them."""
        for address in list(self._sessions) if addresses is None else addresses:
            if session := self._sessions.pop(address, None):
                session.close()
        for number, (target, _) in list(self._outgoing.items()):
            if addresses is None or target in addresses:
                self.receive(Routed(target, self.address, unreachable(number, target)))

    def _send(self, target: str, message: Call | Reply | Cancel) -> None:
        self._route(Routed(self.address, target, message))

    def _cancel(self, number: int) -> None:
        if waiting := self._outgoing.pop(number, None):
            self._send(waiting[0], Cancel(number))

    def serve(self, request: Record, call: Incoming) -> None:
        try:
            if type(request) not in self._handlers:
                self._load(request._tag.partition(".")[0])
            if type(request) not in self._handlers:
                raise ProtocolError(f"This daemon does not serve {request._tag}.")
            answer = self._handlers[type(request)](request, call)
        except Exception as error:
            call._failed(error)
            return
        if answer is not None:
            task = asyncio.ensure_future(answer)
            self._tasks.add(task)
            call.on_cancel = task.cancel
            task.add_done_callback(partial(self._served, call))

    def _served(self, call: Incoming, task: "asyncio.Future[Record | None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            try:
                call.reply(task.result())
            except Exception as error:
                call._failed(error)


def unreachable(number: int, target: str) -> Reply:
    who = "The head" if target == HEAD else f"The daemon on {target}"
    return Reply(number, refusal=Refusal.of(DisconnectedError(f"{who} is gone.")))
