"""Admits the clients on the head's own host: those that know the user's secret."""

import socket
from collections.abc import Callable
from functools import partial

from pyrun.orted import running
from pyrun.protocol import local
from pyrun.protocol.admission import Challenge, Proof, Response
from pyrun.protocol.client import Create
from pyrun.protocol.errors import AccessError
from pyrun.protocol.link import Link, StreamLink, attach
from pyrun.protocol.record import Record


class Gate:
    def __init__(self, create: Create, admit: Callable[[Link], object]) -> None:
        """A head that has its creator for a client leaves the secret alone until another comes."""
        self._universe = create.name
        self._admit = admit
        self._secret = b""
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

    def _load(self) -> None:
        from pyrun.protocol import secret

        self._secret = self._secret or secret.load()

    def _respond(self, link: StreamLink, message: Record) -> None:
        from pyrun.protocol import secret

        if not isinstance(message, Challenge):
            raise AccessError("A client must begin with a challenge.")
        try:
            self._load()
        except AccessError:
            link.send(Response(b"", b""))
            raise
        nonces = message.nonce, secret.new_nonce()
        link.send(Response(nonces[1], secret.proof(self._secret, "head", self._universe, nonces)))
        expected = secret.proof(self._secret, "client", self._universe, nonces)
        link.on_message = partial(self._check, link, expected)

    def _check(self, link: StreamLink, expected: bytes, message: Record) -> None:
        if not (isinstance(message, Proof) and local.matches(message.proof, expected)):
            raise AccessError("A client does not know the secret.")
        link.trust()
        self._admit(link)
