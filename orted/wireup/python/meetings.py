"""The rank API's barrier, fence and allgather on one node.

All three are one kind of collective, so that ranks which disagree on what comes next get an error
and no hang. A rank brings `[rank, operation, payload]`, or to a barrier, nothing at all.
"""

from functools import partial
from typing import Any

import msgpack

from pyrun.orted.tree.exchange import Incoming
from pyrun.orted.wireup.collectives import Collectives
from pyrun.orted.wireup.python.store import Store
from pyrun.protocol import values
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.rank import MAX_GATHERED, Meet, Value

_KIND = "a barrier"


class Meetings:
    def __init__(self, collectives: Collectives, size: int) -> None:
        self.collected: dict[int, dict[str, bytes]] = {}  # By rank: what fences have brought.
        self._collectives = collectives
        self._size = size
        self._last: tuple[bytes, Value | UsageError | None] = b"", None

    def enter(self, rank: int, store: Store, request: Meet, call: Incoming) -> None:
        share, brought = MAX_GATHERED // self._size, b""
        if request.operation == "fence":
            # What is too large to collect is fetched on demand, as if the rank had asked for that.
            brought = values.pack(
                [rank, "fence", store.collect(share) if request.collect else None]
            )
        elif request.operation == "allgather":
            if len(request.data) > share:
                raise LimitError(
                    f"The value has {len(request.data):,} bytes, and the limit for an allgather "
                    f"of {self._size} ranks is {share:,} each.",
                    "Use put() and get(), which move only what is asked for.",
                )
            brought = values.pack([rank, "allgather", request.data])
        self._collectives.enter(_KIND, rank, brought, partial(self._release, call))

    def _release(self, call: Incoming, data: bytes) -> None:
        if data is not self._last[0]:  # Each rank here is released with the same: read it once.
            self._last = data, self._outcome(data)
        outcome = self._last[1]
        if isinstance(outcome, UsageError):
            call.refuse(outcome)
        else:
            call.reply(outcome)

    def _outcome(self, data: bytes) -> Value | UsageError | None:
        unpacker = msgpack.Unpacker(max_buffer_size=0, unicode_errors="surrogateescape")
        unpacker.feed(data)
        brought: list[Any] = sorted(unpacker, key=lambda item: item[0])
        operations = {operation for _, operation, _ in brought}
        if len(brought) < self._size:
            operations.add("barrier")
        for rank, operation, news in brought:
            if operation == "fence" and news is None:
                self.collected.pop(rank, None)  # It may have put newer values.
            elif operation == "fence" and news:
                self.collected.setdefault(rank, {}).update(news)
        if len(operations) > 1:
            called = " and ".join(f"{operation}()" for operation in sorted(operations))
            return UsageError(
                f"The ranks called {called} at the same point.",
                "Every rank must make the same collective calls, in the same order.",
            )
        if operations == {"allgather"}:
            return Value(values.pack([payload for _, _, payload in brought]))
        return None
