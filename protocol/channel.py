"""A blocking link, for clients and ranks, which have no event loop."""

import _socket  # `socket` would be a sixth of what `pyrun.init()` costs.
import _thread
import select
import time
from collections import deque

from pyrun.protocol import lingering
from pyrun.protocol.errors import DisconnectedError, UsageError
from pyrun.protocol.frames import FrameReader, encode
from pyrun.protocol.hello import Hello, check_hello
from pyrun.protocol.record import Record

_READ_SIZE = 1 << 16
_LONG_READ_SIZE = 1 << 20


class Channel:
    """Records over a connected socket. Any thread may send; one at a time receives.

    Our hello goes out with the first record, and the peer's is checked before its first one.
    """

    def __init__(self, connection: _socket.socket, peer: str) -> None:
        connection.setblocking(True)  # Whatever the program gave socket.setdefaulttimeout.
        self.connection = connection
        self.peer = peer  # As errors call it: "the head".
        self._reader = FrameReader()
        self._arrived: deque[Record] = deque()
        self._greeting = b"".join(encode(Hello()))
        self._greeted = False
        self._lingering = lingering.Lingering()
        self._sending = _thread.RLock()
        self._in_send = False

    def send(self, *records: Record) -> None:
        data = b"".join([piece for record in records for piece in encode(record)])
        with self._sending:
            if self._in_send:
                raise UsageError(
                    f"A signal handler called pyrun while a message to {self.peer} was half sent.",
                    "Set a flag in the handler, and make the call outside it.",
                )
            data, self._greeting = self._greeting + data, b""
            try:
                self._in_send = True
                self.connection.sendall(data, _socket.MSG_NOSIGNAL)
            except OSError:
                raise self._lost() from None
            finally:
                self._in_send = False

    def receive(self, timeout: float | None = None) -> Record | None:
        """The next record, or None if `timeout` seconds pass first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._arrived:
            if deadline is not None and not self._readable(deadline - time.monotonic()):
                return None
            self._read(whole=deadline is None)
        return self._arrived.popleft()

    def close(self) -> None:
        """Hang up, which also wakes a thread that waits in `receive`."""
        try:
            self.connection.shutdown(_socket.SHUT_RDWR)
        except OSError:
            pass
        self.connection.close()

    def linger(self) -> None:
        """Before a `receive` whose record should come at once."""
        if self._arrived or not self._lingering.is_due():
            return
        poller, until = select.poll(), time.monotonic() + lingering.SECONDS
        poller.register(self.connection, select.POLLIN)
        while not poller.poll(0):
            if time.monotonic() > until:
                self._lingering.missed()
                return
        self._lingering.paid()

    def _readable(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(max(timeout, 0) * 1000))

    def _read(self, whole: bool) -> None:
        missing = self._reader.missing
        try:
            if whole and missing > _READ_SIZE:
                data = self.connection.recv(min(missing, _LONG_READ_SIZE), _socket.MSG_WAITALL)
            else:
                data = self.connection.recv(_READ_SIZE)
        except OSError:
            data = b""
        if not data:
            raise self._lost()
        for record in self._reader.feed(data):
            if self._greeted:
                self._arrived.append(record)
            else:
                check_hello(record, self.peer)
                self._greeted = True

    def _lost(self) -> DisconnectedError:
        return DisconnectedError(f"The connection to {self.peer} was lost.")
