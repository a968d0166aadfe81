"""The messages that wait for one rank, and its calls that wait for a message.

A letter is only lent to a call, until the rank says that it has it: so a `recv` that is cancelled
while its answer is on the way loses nothing.
"""

from collections import OrderedDict
from itertools import count

from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.python.waits import Waits
from pyrun.protocol.errors import DisconnectedError, LimitError, WaitTimeoutError
from pyrun.protocol.rank import MAX_UNREAD, Letter, Receive

_OVERHEAD = 256  # What a letter counts for besides its data.


class Mailbox:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._letters: OrderedDict[int, Letter] = OrderedDict()
        self._lent: set[int] = set()
        self._size = 0
        self._serials = count()
        self._waits: Waits[Receive] = Waits()

    def deliver(self, source: int, tag: int, data: bytes) -> None:
        if self._size + _OVERHEAD + len(data) > MAX_UNREAD:
            raise LimitError(
                f"Rank {self._rank} has its limit of {MAX_UNREAD:,} bytes of unread messages.",
                "Send again when it has received some.",
            )
        letter = Letter(next(self._serials), source, tag, data)
        self._letters[letter.serial] = letter
        self._size += _OVERHEAD + len(data)
        self._offer(letter)

    def receive(self, request: Receive, call: Incoming) -> bool:
        """Whether the call has to wait."""
        for letter in self._letters.values():
            if letter.serial not in self._lent and _matches(request, letter):
                self._lend(letter, call)
                return False
        sender = "any rank" if request.source is None else f"rank {request.source}"
        tagged = "" if request.tag is None else f" with the tag {request.tag}"
        late = f"No message{tagged} came from {sender} within {request.timeout or 0:g} s."
        self._waits.add(call, request, request.timeout, WaitTimeoutError(late))
        return True

    def taken(self, serial: int) -> None:
        if serial in self._lent:
            self._lent.remove(serial)
            self._size -= _OVERHEAD + len(self._letters.pop(serial).data)

    @property
    def is_awaited(self) -> bool:
        return bool(self._waits)

    def sources_awaited(self) -> set[int | None]:
        return {request.source for _, request in self._waits.items()}

    def give_up_on(self, source: int | None) -> None:
        """That rank has exited; None stands for all the others."""
        who = "Every other rank" if source is None else f"Rank {source}"
        for call, request in self._waits.items():
            if request.source == source:
                self._waits.remove(call)
                call.refuse(DisconnectedError(f"{who} has exited, and sent no such message."))

    def _offer(self, letter: Letter) -> None:
        for call, request in self._waits.items():
            if _matches(request, letter):
                self._waits.remove(call)
                self._lend(letter, call)
                return

    def _lend(self, letter: Letter, call: Incoming) -> None:
        def put_back() -> None:
            if letter.serial in self._lent:
                self._lent.remove(letter.serial)
                self._offer(letter)

        self._lent.add(letter.serial)
        call.on_cancel = put_back
        call.stream(letter)


def _matches(request: Receive, letter: Letter) -> bool:
    return request.source in (None, letter.source) and request.tag in (None, letter.tag)
