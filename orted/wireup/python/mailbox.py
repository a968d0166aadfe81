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

_Wish = tuple[int | None, int | None]  # A source and a tag, where None stands for any.


class Mailbox:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # Each letter is under all the wishes that it fits, by its serial number.
        self._letters: dict[_Wish, OrderedDict[int, Letter]] = {}
        self._lent: dict[int, Letter] = {}
        self._size = 0
        self._serials = count()
        self._waits: Waits[_Wish] = Waits()

    def deliver(self, source: int, tag: int, data: bytes) -> None:
        if self._size + _OVERHEAD + len(data) > MAX_UNREAD:
            raise LimitError(
                f"Rank {self._rank} has its limit of {MAX_UNREAD:,} bytes of unread messages.",
                "Send again when it has received some.",
            )
        letter = Letter(next(self._serials), source, tag, data)
        for wish in _wishes_for(letter):
            self._letters.setdefault(wish, OrderedDict())[letter.serial] = letter
        self._size += _OVERHEAD + len(data)
        self._offer(letter)

    def receive(self, request: Receive, call: Incoming) -> bool:
        """Whether the call has to wait."""
        wish = request.source, request.tag
        for letter in self._letters[wish].values() if wish in self._letters else ():
            if letter.serial not in self._lent:
                self._lend(letter, call)
                return False
        sender = "any rank" if request.source is None else f"rank {request.source}"
        tagged = "" if request.tag is None else f" with the tag {request.tag}"
        late = f"No message{tagged} came from {sender} within {request.timeout or 0:g} s."
        self._waits.add(call, wish, request.timeout, WaitTimeoutError(late))
        return True

    def taken(self, serial: int) -> None:
        if letter := self._lent.pop(serial, None):
            self._size -= _OVERHEAD + len(letter.data)
            for wish in _wishes_for(letter):
                del self._letters[wish][serial]
                if not self._letters[wish]:
                    del self._letters[wish]

    @property
    def is_awaited(self) -> bool:
        return bool(self._waits)

    def sources_awaited(self) -> set[int | None]:
        return {source for source, _ in self._waits.wishes()}

    def give_up_on(self, source: int | None) -> None:
        """That rank has exited; None stands for all the others."""
        who = "Every other rank" if source is None else f"Rank {source}"
        for wish in self._waits.wishes():
            while wish[0] == source and (call := self._waits.take_oldest(wish)):
                call.refuse(DisconnectedError(f"{who} has exited, and sent no such message."))

    def _offer(self, letter: Letter) -> None:
        if self._waits and (call := self._waits.take_oldest(*_wishes_for(letter))):
            self._lend(letter, call)

    def _lend(self, letter: Letter, call: Incoming) -> None:
        def put_back() -> None:
            if self._lent.pop(letter.serial, None):
                self._offer(letter)

        self._lent[letter.serial] = letter
        call.on_cancel = put_back
        call.stream(letter)


def _wishes_for(letter: Letter) -> list[_Wish]:
    return [(letter.source, letter.tag), (letter.source, None), (None, letter.tag), (None, None)]
