"""The values that one rank has put. They stay on its node after it exits, until the job ends."""

from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.python.waits import Waits
from pyrun.protocol.errors import DisconnectedError, LimitError, NotFoundError, WaitTimeoutError
from pyrun.protocol.rank import MAX_KEY_LENGTH, MAX_STORED, Get, Value

_OVERHEAD = 128  # What a key counts for besides its text and value.


class ValueStore:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._values: dict[str, bytes] = {}
        self._uncollected: dict[str, bytes] = {}
        self._size = 0
        self._waits: Waits[str] = Waits()

    def put(self, key: str, data: bytes) -> None:
        if len(key) > MAX_KEY_LENGTH:
            raise LimitError(f"A key has {len(key)} characters, and the limit is {MAX_KEY_LENGTH}.")
        old = self._values.get(key)
        size = self._size + len(data) + (_OVERHEAD + len(key) if old is None else -len(old))
        if size > MAX_STORED:
            raise LimitError(
                f"A rank may put {MAX_STORED:,} bytes in all, and {key!r} would pass that.",
                "Reuse keys, or move bulk data by MPI, sockets or files.",
            )
        self._size = size
        self._values[key] = self._uncollected[key] = data
        while call := self._waits.take_oldest(key):
            call.reply(Value(data))

    def get(self, request: Get, call: Incoming, exited: bool) -> None:
        key = request.key
        if key in self._values:
            call.reply(Value(self._values[key]))
        elif request.timeout == 0:
            raise NotFoundError(
                f"Rank {self._rank} has not put the key {key!r:.80}.",
                "Call fence() after put(), or give get() a timeout to wait for it.",
            )
        elif exited:
            raise self._never(key)
        else:
            late = f"Rank {self._rank} did not put {key!r:.80} within {request.timeout or 0:g} s."
            self._waits.add(call, key, request.timeout, WaitTimeoutError(late))

    def collect(self, room: int) -> dict[str, bytes] | None:
        """What was put since the last collection; None if that would take more room."""
        if sum(len(key) + len(data) + 10 for key, data in self._uncollected.items()) > room:
            return None
        news, self._uncollected = self._uncollected, {}
        return news

    def rank_ended(self) -> None:
        for key in self._waits.wishes():
            while call := self._waits.take_oldest(key):
                call.refuse(self._never(key))

    def _never(self, key: str) -> DisconnectedError:
        return DisconnectedError(f"Rank {self._rank} has exited without putting {key!r:.80}.")
