"""The rank API's barrier, fence and allgather on one node.

All three are one kind of collective, so that ranks which disagree on what comes next get an error
and no hang. A rank brings a header and a msgpack value, or to a barrier, nothing at all.
"""

import struct
from collections.abc import Iterator
from functools import partial

import msgpack

from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.collectives import Collectives
from pyrun.orted.wireup.python.store import ValueStore
from pyrun.protocol import values
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.rank import MAX_GATHERED, Meet, Value

_KIND = "a barrier"
_HEADER = struct.Struct("!I?I")  # The rank, whether it is a fence, and the length of the value.


class Meetings:
    def __init__(self, collectives: Collectives, size: int, ranks_here: int) -> None:
        self.collected: dict[int, dict[str, bytes]] = {}  # By rank: what fences have brought.
        self._collectives = collectives
        self._size = size
        self._ranks_here = ranks_here
        # The round that is being released, its answer, and how many ranks here have yet to get it.
        self._releasing: tuple[bytes, Value | UsageError | None, int] | None = None

    def enter(self, rank: int, store: ValueStore, request: Meet, call: Incoming) -> None:
        share, brought = MAX_GATHERED // self._size, b""
        if request.operation == "fence":
            # What is too large to collect is fetched on demand, as if the rank had asked for that.
            brought = _contribution(rank, True, store.collect(share) if request.collect else None)
        elif request.operation == "allgather":
            if len(request.data) > share:
                raise LimitError(
                    f"The value has {len(request.data):,} bytes, and the limit for an allgather "
                    f"of {self._size} ranks is {share:,} each.",
                    "Use put() and get(), which move only what is asked for.",
                )
            brought = _contribution(rank, False, request.data)
        self._collectives.enter(_KIND, rank, brought, partial(self._release, call))

    def _release(self, call: Incoming, data: bytes) -> None:
        if self._releasing and self._releasing[0] is data:  # All ranks here share one answer.
            _, answer, left = self._releasing
        else:
            answer, left = self._outcome(data), self._ranks_here
        self._releasing = (data, answer, left - 1) if left > 1 else None
        if isinstance(answer, UsageError):
            call.refuse(answer)
        else:
            call.reply(answer)

    def _outcome(self, data: bytes) -> Value | UsageError | None:
        brought = sorted(_contributions(data), key=lambda item: item[0])
        operations = {"fence" if fence else "allgather" for _, fence, _ in brought}
        if len(brought) < self._size:
            operations.add("barrier")
        for rank, fence, packed in brought:
            news = values.unpack(bytes(packed)) if fence else {}
            if news is None:
                self.collected.pop(rank, None)  # It may have put newer values.
            elif news:
                self.collected.setdefault(rank, {}).update(news)
        if len(operations) > 1:
            called = " and ".join(f"{operation}()" for operation in sorted(operations))
            return UsageError(
                f"The ranks called {called} at the same point.",
                "Every rank must make the same collective calls, in the same order.",
            )
        if operations == {"allgather"}:
            array = msgpack.Packer().pack_array_header(len(brought))
            return Value(b"".join([array, *(packed for _, _, packed in brought)]))
        return None


def _contribution(rank: int, fence: bool, value: object) -> bytes:
    packed = values.pack(value)
    return _HEADER.pack(rank, fence, len(packed)) + packed


def _contributions(data: bytes) -> Iterator[tuple[int, bool, memoryview]]:
    """Views, since the data may be a quarter of a gigabyte."""
    view, end = memoryview(data), 0
    while end < len(data):
        rank, fence, length = _HEADER.unpack_from(data, end)
        end += _HEADER.size + length
        yield rank, fence, view[end - length : end]
