"""Sending one record to many receivers, at the cost in memory of sending it to one.

Each link streams the same encoded pieces at its own peer's pace. Records that differ but hold the
same bulk data, as the replies to the ranks of an allgather do, share it in the same way.
"""

from collections.abc import Iterable
from typing import Protocol

from pyrun.orted.tree.children import Child
from pyrun.protocol.frames import encode
from pyrun.protocol.link import StreamLink
from pyrun.protocol.record import Record


class Receiver(Protocol):
    def send(self, message: Record, /) -> None: ...


def broadcast(receivers: Iterable[Receiver], message: Record) -> None:
    pieces: list[bytes] = []
    for receiver in list(receivers):
        link = receiver.link if isinstance(receiver, Child) else receiver
        if isinstance(link, StreamLink):
            pieces = pieces or encode(message)
            link.send_encoded(pieces)
        else:
            receiver.send(message)
