"""One Attach call, from a client's side."""

import itertools
import os
import select
from collections.abc import Callable

from pyrun.launcher.debugging.terminal import Terminal
from pyrun.protocol import consoles
from pyrun.protocol.calls import Call, Cancel, Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.record import Record

TICK = 0.1  # Seconds. Nothing tells us of `fg`, and SIGWINCH does not reach a deputy.
_numbers = itertools.count(2)  # Call 1 is the watchdog's.


class Attachment:
    def __init__(
        self,
        send: Callable[[Record], None],
        job: int,
        rank: int,
        size: tuple[int, int],
        in_turn: bool = False,
        for_program: bool = False,
    ) -> None:
        self.call, self.job, self.rank = next(_numbers), job, rank
        self.opened: consoles.Opened | None = None
        self.outcome: consoles.Closed | PyrunError | None = None  # Once it is over.
        self._send, self._size = send, size
        self._owed = 0
        term = os.environ.get("TERM", "dumb")
        send(Call(self.call, consoles.Attach(job, rank, size, term, in_turn, for_program)))

    def receive(self, reply: Reply) -> bytes:
        """Returns what is to be shown."""
        match reply.value:
            case consoles.Opened() as opened:
                self.opened = opened
            case consoles.Closed() as closed:
                self.outcome = closed
            case consoles.Shown(data):
                self._owed += len(data)
                if self._owed >= consoles.WINDOW // 2:
                    self._tell(consoles.Seen(self.job, self.rank, self._owed))
                    self._owed = 0
                return data
            case _ if reply.refusal:
                self.outcome = reply.refusal.error()
        return b""

    def type(self, data: bytes) -> None:
        self._tell(consoles.Typed(self.job, self.rank, data))

    def serve(self, terminal: Terminal) -> None:
        """Pass on what has been typed, and a new size. A terminal that has hung up leaves."""
        if not self.opened or self.outcome:
            return
        if (typed := terminal.read()) is None:
            self._send(Cancel(self.call))
            self.outcome = consoles.Closed("resumed")
        elif typed:
            self.type(typed)
        if (size := terminal.size) != self._size:
            self._size = size
            self._tell(consoles.Resized(self.job, self.rank, size))

    def _tell(self, request: consoles.ForRank) -> None:
        self._send(Call(0, request))


def next_message(channel: Channel, terminal: Terminal | None, seconds: float) -> Record | None:
    """None as soon as a key is pressed on the terminal, or after so many seconds."""
    if message := channel.receive(0):
        return message
    poller = select.poll()
    poller.register(channel.connection, select.POLLIN)
    if terminal:
        poller.register(terminal.descriptor, select.POLLIN)
    poller.poll(max(seconds, 0) * 1000)
    return channel.receive(0)
