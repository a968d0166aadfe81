"""Links: records to and from one peer, under an event loop.

A link's owner sets `on_message` and `on_close`. Sending never blocks and never raises for a peer
that is gone: the owner hears of that once, through `on_close`, unless it closed the link itself.

Records leave in the order in which they were sent. One that has to wait is only referred to, and is
handed to the socket a little at a time, so a link holds no copy of data that others send too.
"""

import asyncio
import socket
import struct
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from pyrun.protocol.errors import PyrunError
from pyrun.protocol.frames import MAX_FRAME, FrameReader, encode
from pyrun.protocol.hello import Hello, OtherProtocolError, check_hello
from pyrun.protocol.record import Record

_PROBES = 4  # Of an idle TCP connection, in a heartbeat timeout.
_LONGEST_INTERVAL = 32767  # Seconds between probes: Linux takes no more.
# Of struct tcp_info: the unanswered retransmissions and probes, and milliseconds since an answer.
_TCP_INFO = struct.Struct("2xBB52xI")
_UNIX_BUFFER = 1 << 20  # A frame of output fits, so each costs its reader one wake-up.
_WRITE_SIZE = 1 << 17  # TLS copies what it is given, twice.
_WRITES_IN_A_TURN = 8  # Then the loop serves others, however fast this peer reads.
_HIGH_WATER = 1 << 16  # In the transport's buffer.
_STRANGERS_BYTES = 4096
_STRANGERS_SECONDS = 60.0


class Keepalive(Record):
    """From the end of a TCP link that listens: how long a host may leave packets unanswered."""

    timeout: float


def _ignore(_: object) -> None:
    pass


class Link:
    def __init__(self) -> None:
        self.on_message: Callable[[Record], None] = _ignore
        self.on_close: Callable[[str], None] = _ignore  # Gets the reason, as a sentence.
        self.closed = False
        self.heard = False  # Set by anything that arrives; whoever watches for silence clears it.
        self.local_address = ""  # Our own IP address, as this peer reaches it.
        self.peer_address = ""

    def send(self, record: Record) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Hang up after what was sent has left."""
        raise NotImplementedError

    @property
    def backlog(self) -> int:
        """The bytes that were sent, and that the peer has yet to take."""
        return 0

    async def drained(self) -> None:
        """Return when the peer has caught up."""

    async def flushed(self) -> None:
        """Return when a link that was closed has sent all it had."""

    def abort(self, reason: str) -> None:
        """Hang up, and tell the owner why."""
        if not self.closed:
            self.close()
            self.on_close(reason)

    def deliver(self, record: Record) -> None:
        """Hand a record to the owner. Whatever goes wrong with it costs only this link."""
        try:
            self.on_message(record)
        except PyrunError as error:
            self.abort(str(error))
        except Exception as error:
            traceback.print_exc()
            self.abort(f"A bug in pyrun broke the link: {error!r}.")


class StreamLink(Link, asyncio.Protocol):
    """A link over a socket, with or without TLS. Hellos are exchanged and checked here."""

    def __init__(self, peer: str) -> None:
        super().__init__()
        self.peer = peer  # As errors call it: "the head".
        self.on_hello: Callable[[], None] = lambda: None
        self.other_protocol: OtherProtocolError | None = None  # If that is why it was closed.
        self._reader = FrameReader()
        self._greeted = False
        self._unsent: deque[bytes | memoryview] = deque()
        self._unsent_size = 0
        self._emptied = asyncio.Event()
        self._next_turn: asyncio.Handle | None = None
        self._backed_up = False
        self._lost = asyncio.Event()
        self._why_lost = "The connection was closed."
        self._probation: asyncio.TimerHandle | None = None
        self._watching: asyncio.TimerHandle | None = None
        self._allowance = _STRANGERS_BYTES

    def distrust(self) -> None:
        """Until `trust`, the peer has yet to show who it is, in little time and few bytes."""
        later = asyncio.get_running_loop().call_later
        self._probation = later(_STRANGERS_SECONDS, self.abort, "It did not say who it is.")

    def trust(self) -> None:
        if self._probation:
            self._probation.cancel()
            self._probation = None

    def watch_host(self, timeout: float) -> None:
        """Abort once the peer's host has answered nothing for so many seconds.

        Its kernel answers even for a process that is suspended, or does not read. TCP's keepalive
        alone rests while data is under way, and TCP_USER_TIMEOUT would cut off such a process.
        """
        if not self.local_address or self._watching or self._transport.is_closing():
            return
        interval = int(min(_LONGEST_INTERVAL, max(1, timeout / _PROBES)))
        connection = self._transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, interval)

        def check() -> None:
            self._watching = asyncio.get_running_loop().call_later(interval / 2, check)
            with suppress(OSError, ValueError):  # It has just closed, or the kernel does not tell.
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                resent, probes, silence = _TCP_INFO.unpack(info)
                if max(resent, probes) > 1 and silence / 1000 > timeout:
                    self._why_lost = f"Its host has not answered for {timeout:g} s."
                    self._transport.abort()

        check()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_HIGH_WATER)
        address = transport.get_extra_info("sockname")
        if isinstance(address, tuple):
            self.local_address = address[0]
            self.peer_address = (transport.get_extra_info("peername") or [""])[0]
        self.send(Hello())

    def data_received(self, data: bytes) -> None:
        self.heard = True
        try:
            for record in self._reader.feed(data):
                if self.closed:
                    return
                if not self._greeted:
                    check_hello(record, self.peer)
                    self._greeted = True
                    self.on_hello()
                elif type(record) is Keepalive:
                    self.watch_host(record.timeout)
                else:
                    self.deliver(record)
        except PyrunError as error:
            self.other_protocol = error if isinstance(error, OtherProtocolError) else None
            self.abort(str(error))
        if self._probation:
            self._allowance -= len(data)
            if self._allowance < 0:
                self.abort("It did not say who it is.")

    def connection_lost(self, error: Exception | None) -> None:
        if self._probation:
            self._probation.cancel()
        if self._watching:
            self._watching.cancel()
        self._drop_unsent()
        self._lost.set()
        if not self.closed:
            self.closed = True
            self.on_close(self._why_lost)

    def pause_writing(self) -> None:
        self._backed_up = True

    def resume_writing(self) -> None:
        self._backed_up = False
        self._write_soon()  # Not from within the transport, which may be in the middle of a write.

    def send(self, record: Record) -> None:
        if not self.closed:
            self.send_encoded(encode(record))

    def send_encoded(self, pieces: Sequence[bytes]) -> None:
        """Send what `encode` gave, which other links may be sending too."""
        if self.closed or self._transport.is_closing():
            return
        if self._unsent_size > MAX_FRAME:
            self._transport.abort()  # It asks and asks, and never reads.
            return
        size = sum(map(len, pieces))
        if size <= _WRITE_SIZE and not self._unsent and not self._backed_up:
            self._transport.writelines(pieces)
            return
        self._unsent += pieces
        self._unsent_size += size
        if not self._next_turn:
            self._write()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if not self._unsent:
                self._transport.close()

    def abort(self, reason: str) -> None:
        if not self.closed:
            self._drop_unsent()  # A peer that is given up on may never take it.
            super().abort(reason)

    @property
    def backlog(self) -> int:
        return self._unsent_size

    async def drained(self) -> None:
        while self._unsent:
            self._emptied.clear()
            await self._emptied.wait()

    async def flushed(self) -> None:
        await self._lost.wait()

    def _drop_unsent(self) -> None:
        self._unsent.clear()
        self._unsent_size = 0
        self._emptied.set()

    def _write_soon(self) -> None:
        if self._unsent and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._write)

    def _write(self) -> None:
        self._next_turn = None
        for _ in range(_WRITES_IN_A_TURN):
            if not self._unsent or self._backed_up or self._transport.is_closing():
                return
            self._transport.writelines(self._take_unsent())
            if not self._unsent:
                self._emptied.set()
                if self.closed:
                    self._transport.close()
        self._write_soon()

    def _take_unsent(self) -> list[bytes | memoryview]:
        taken, room = [], _WRITE_SIZE
        while self._unsent and room:
            piece = self._unsent.popleft()
            if len(piece) > room:
                view = memoryview(piece)
                self._unsent.appendleft(view[room:])
                piece = view[:room]
            taken.append(piece)
            room -= len(piece)
        self._unsent_size -= _WRITE_SIZE - room
        return taken


async def attach(link: StreamLink, connection: socket.socket) -> None:
    """Run a link over a connected unix socket."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: link, connection)


class MemoryLink(Link):
    """One end of a link within a process, as between the head and its own node daemon."""

    _other: "MemoryLink"

    @classmethod
    def pair(cls) -> tuple["MemoryLink", "MemoryLink"]:
        one, other = cls(), cls()
        one._other, other._other = other, one
        return one, other

    def __init__(self) -> None:
        super().__init__()
        self._later = asyncio.get_running_loop().call_soon

    def send(self, record: Record) -> None:
        if not self.closed:
            self._later(self._other._arrive, record)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._later(self._other.abort, "The connection was closed.")

    def _arrive(self, record: Record) -> None:
        if not self.closed:
            self.heard = True
            self.deliver(record)
