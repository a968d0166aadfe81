"""PMI_PORT: how ranks reach their daemon if a container's runtime closes their descriptors.

The port is on loopback. The kernel must say that a connection is our user's, and the client must
give a rank's PMI_ID. That is a random number, since the user id alone admits nobody; and since
clients hold it in an int, a run of wrong ones closes the port.
"""

import asyncio
import os
import socket
from collections.abc import Callable

from pyrun.orted.tree.accept import Acceptor
from pyrun.orted.wireup.dialects import WireupJob
from pyrun.orted.wireup.loopback import peer_of
from pyrun.orted.wireup.pmi.engine import ACCEPT_PMI_2
from pyrun.orted.wireup.pmi.wire import PmiCommand
from pyrun.orted.wireup.pmi.wire2 import Pmi2Command, StreamParser
from pyrun.protocol.errors import REFUSED, ProtocolError

MAX_WRONG_IDS = 32
_PATIENCE = 60.0  # Seconds, for a connection to say whose it is.
_MAX_GREETING = 4096
_ID_FIELDS = ("pmiid", "srcid", "pmirank")  # In PMI-1, Slurm's PMI-2 and MPICH's.

# Gets the rank, its connection and that one's parser, and the request that named the rank.
Admit = Callable[[int, socket.socket, StreamParser, PmiCommand], None]


class PmiPort:
    def __init__(self, local_job: WireupJob, admit: Admit) -> None:
        self._local_job = local_job
        self._admit = admit
        self._ranks: dict[str, int] = {}  # By id.
        self._wrong_ids = 0
        self._greetings: dict[socket.socket, asyncio.Task[None]] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._acceptor: Acceptor | None = Acceptor(
            listener, local_job.scope.guard(self._accept), rationed=False
        )

    def variables(self, rank: int) -> dict[str, str]:
        while (number := str(int.from_bytes(os.urandom(4)) >> 1)) in self._ranks:
            pass
        self._ranks[number] = rank
        return {"PMI_PORT": self._address, "PMI_ID": number}

    def close(self) -> None:
        if self._acceptor:
            self._acceptor.close()
            self._acceptor = None
        for greeting in self._greetings.values():
            greeting.cancel()

    def _accept(self, connection: socket.socket) -> None:
        peer = peer_of(connection)
        if not peer or peer.uid != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        greeting = self._local_job.scope.create_task(self._greet(connection))
        self._greetings[connection] = greeting
        greeting.add_done_callback(lambda _: self._close_unless_admitted(connection))

    def _close_unless_admitted(self, connection: socket.socket) -> None:
        if self._greetings.pop(connection, None):
            connection.close()

    async def _greet(self, connection: socket.socket) -> None:
        parser = StreamParser()
        try:
            async with asyncio.timeout(_PATIENCE):
                request = await _introduction(connection, parser)
        except (OSError, ProtocolError):
            return
        given = next((request.fields[key] for key in _ID_FIELDS if key in request.fields), "")
        if given in self._ranks:
            del self._greetings[connection]
            self._admit(self._ranks[given], connection, parser, request)
            return
        self._wrong_ids += 1
        if self._wrong_ids == MAX_WRONG_IDS:
            self.close()
            cause = f"{MAX_WRONG_IDS} connections to PMI_PORT gave no rank's PMI_ID."
            remedy = "Pass PMI_ID on to the program unchanged."
            self._local_job.fail("node", REFUSED, None, cause, remedy)


async def _introduction(connection: socket.socket, parser: StreamParser) -> PmiCommand:
    """PMI-1 begins with `initack`. PMI-2 tells who it is only in its second request."""
    loop, left = asyncio.get_running_loop(), _MAX_GREETING
    while left and (data := await loop.sock_recv(connection, left)):
        left -= len(data)
        match parser.feed(data):
            case []:
                pass
            case [PmiCommand(starts_pmi_2=True)]:
                await loop.sock_sendall(connection, ACCEPT_PMI_2)
            case [Pmi2Command("fullinit") as request]:
                return request
            case [PmiCommand("initack") as line] if not isinstance(line, Pmi2Command):
                return line
            case _:
                break
    raise ProtocolError("It did not say which rank it is.")
