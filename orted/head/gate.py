"""Admits the clients on the head's own host: those that know the user's secret."""

import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pyrun.orted import running
from pyrun.protocol import local
from pyrun.protocol.admission import Challenge, Proof, Response
from pyrun.protocol.client import Create
from pyrun.protocol.errors import AccessError
from pyrun.protocol.link import Link, StreamLink, attach
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.protocol.secret import Prover


class Gate:
    def __init__(self, create: Create, admit: Callable[[Link], object]) -> None:
        """A head that has its creator for a client leaves the secret alone until another comes."""
        self._universe = create.name
        self._admit = admit
        self._prover: Prover | None = None
        if create.detached:  # It may outlast the login that lets it read the user's files.
            try:
                self._load()
            except AccessError as error:
                if not create.contact_file:
                    raise
                running.log(f"Clients on this host need the contact file too. {error.message}")

    def receive(self, connection: socket.socket) -> None:
        if not local.is_ours(connection):
            connection.close()
            return
        link = StreamLink("the client")
        link.distrust()
        link.on_message = partial(self._respond, link)
        running.background(attach(link, connection))

    def _load(self) -> "Prover":
        from pyrun.protocol.secret import Prover

        self._prover = self._prover or Prover(self._universe)
        return self._prover

    def _respond(self, link: StreamLink, message: Record) -> None:
        from pyrun.protocol.secret import new_nonce

        if not isinstance(message, Challenge):
            raise AccessError("A client must begin with a challenge.")
        try:
            prover = self._load()
        except AccessError:
            link.send(Response(b"", b""))
            raise
        nonces = message.nonce, new_nonce()
        link.send(Response(nonces[1], prover.proof("head", nonces)))
        link.on_message = partial(self._check, link, prover.proof("client", nonces))

    def _check(self, link: StreamLink, expected: bytes, message: Record) -> None:
        if not (isinstance(message, Proof) and local.matches(message.proof, expected)):
            raise AccessError("A client does not know the secret.")
        link.trust()
        self._admit(link)
