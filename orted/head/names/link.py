"""A head's link to a global name server, which is another head. It is dialled when needed."""

import asyncio
from collections.abc import Callable
from typing import Any

from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol.calls import HEAD, Reply, Routed
from pyrun.protocol.contact import parse_contact
from pyrun.protocol.dial import dial
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.link import StreamLink
from pyrun.protocol.names import Forwarded, Lookup
from pyrun.protocol.record import Record

_PATIENCE = 15.0  # Seconds for a connection, or for an answer that needs no waiting.
_REMEDY = "Check that `pyorted serve --names-only` runs, and that the contact file is its latest."


class NameServerLink:
    def __init__(self, contact_file: bytes) -> None:
        self.jobs: set[int] = set()  # Those that use it.
        self._contact = parse_contact(contact_file, "The file given to --name-server")
        self._link: StreamLink | None = None
        self._dialling = asyncio.Lock()
        self._exchange = Exchange("", self._send, lambda _: None)
        # The calls that keep names alive, by job and rank; None for those of the job as a whole.
        self._holds: dict[tuple[int | None, int | None], set[Callable[[], None]]] = {}

    async def connect(self) -> None:
        async with self._dialling:
            if self._link is None or self._link.closed:
                try:
                    self._link = await dial(self._contact, "the name server", _PATIENCE)
                except DisconnectedError as error:
                    raise DisconnectedError(error.message, _REMEDY) from None
                self._link.on_message = self._receive
                self._link.on_close = lambda _: self._exchange.lose()

    async def ask(self, request: Forwarded) -> Any:
        """The first answer. If the server keeps the call open, it stays so until `release`."""
        await self.connect()
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        inner = request.request
        lifetime = getattr(inner, "lifetime", "rank")
        holds = self._holds.setdefault(
            (request.job, request.rank if lifetime == "rank" else None), set()
        )

        def arrive(reply: Reply) -> None:
            if not reply.more:
                holds.discard(cancel)
            elif not answer.done():
                holds.add(cancel)
            if not answer.done():
                answer.set_result(reply)

        cancel = self._exchange.start(HEAD, request, arrive)
        wait = inner.timeout if isinstance(inner, Lookup) else 0
        try:
            reply = await asyncio.wait_for(answer, None if wait is None else wait + _PATIENCE)
        except TimeoutError:
            raise self._failure("does not answer") from None
        finally:
            if cancel not in holds or request.job not in self.jobs:
                cancel()
        if reply.refusal:
            error = reply.refusal.error()
            raise self._failure("is gone") if isinstance(error, DisconnectedError) else error
        return reply.value

    def release(self, job: int, rank: int | None = None) -> None:
        """Lets go of a rank's names, or of all of a job's."""
        owners = [(job, rank)] if rank is not None else [o for o in self._holds if o[0] == job]
        for owner in owners:
            for cancel in self._holds.pop(owner, ()):
                cancel()

    def close(self) -> None:
        if self._link:
            self._link.abort("No job uses it.")

    def _send(self, routed: Routed) -> None:
        assert self._link
        self._link.send(routed.message)

    def _receive(self, message: Record) -> None:
        if isinstance(message, Reply):
            self._exchange.receive(Routed(HEAD, "", message))

    def _failure(self, what: str) -> DisconnectedError:
        return DisconnectedError(f"The name server at {self._contact.where()} {what}.", _REMEDY)
