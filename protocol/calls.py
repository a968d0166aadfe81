"""Calls: a request and its replies, between any two of rank, client, node daemon and head.

A call ends with its first reply that has `more` unset, or when the caller cancels it. A
subscription is a call that stays open.
"""

from pyrun.protocol import errors
from pyrun.protocol.record import Record

HEAD = ""  # The head's address. A node daemon's is the name of its node.


class Refusal(Record):
    """A PyrunError on its way to whoever will raise or print it."""

    kind: str
    message: str
    remedy: str = ""

    @classmethod
    def of(cls, error: errors.PyrunError) -> "Refusal":
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(known.__name__, error.message, error.remedy)

    def error(self) -> errors.PyrunError:
        kind = getattr(errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, errors.PyrunError)
        return (kind if known else errors.PyrunError)(self.message, self.remedy)  # type: ignore[misc]


class Call(Record):
    id: int  # Chosen by the caller; 0 asks for no reply.
    request: Record
    job: int | None = None  # On whose behalf: filled in by the rank's node daemon.
    rank: int | None = None


class Reply(Record):
    id: int
    value: Record | None = None
    refusal: Refusal | None = None
    more: bool = False


class Cancel(Record):
    id: int


class Routed(Record):
    """Carries a call through the tree."""

    source: str
    target: str
    message: Call | Reply | Cancel
