"""The name server's requests, all addressed to the head, and its answers.

A scope is "local" (this universe) or "global" (the name server of the caller's job). The head
checks scopes, so a dialect passes on whatever its rank said.
"""

from typing import Literal

from pyrun.protocol.errors import LimitError
from pyrun.protocol.record import Record

LOCAL = "local"
GLOBAL = "global"

MAX_NAME_LENGTH = 1024
MAX_VALUE_SIZE = 1 << 20
MAX_TOTAL_SIZE = 64 << 20

# With whose end a thing is cleaned up. What a client that is no rank makes, always stays.
Lifetime = Literal["rank", "job", "universe"]

# What a value's bytes are, so that every dialect can read what another published.
Form = Literal["text", "bytes", "msgpack"]


class Publish(Record):
    """Answered with no value, or AlreadyExistsError."""

    name: str
    value: bytes
    form: Form = "text"
    scope: str | None = None  # None is global if the job has a name server, and else local.
    lifetime: Lifetime = "rank"
    once: bool = False  # The first lookup that finds it takes it away.


class Lookup(Record):
    """Answered with Published; else NotFoundError if it did not wait, WaitTimeoutError if it did.

    Cancelling the call ends the wait.
    """

    name: str
    scopes: list[str] = []  # Tried in order. Empty is local, then global if there is a server.
    timeout: float | None = 0  # How long to wait for the name; None is for ever.


class Unpublish(Record):
    """Answered with no value, NotFoundError, or AccessError for a name that is another's.

    A name is its rank's, its job's or anybody's, according to its lifetime.
    """

    name: str | None  # None is every name that the calling rank published.
    scopes: list[str] = []  # As for a lookup.


class ListNames(Record):
    """Answered with Names: those that this head holds."""


class Published(Record):
    name: str
    value: bytes
    form: Form
    scope: str
    job: int | None  # The publisher, in its own universe; None for a client.
    rank: int | None
    run: str = ""  # Which universe that is; empty for the one that asked.


class Names(Record):
    names: list[Published]


class Forwarded(Record):
    """A head's request to the global name server, on behalf of one of its ranks.

    A forwarded Publish with a lifetime below "universe" is answered with `more` set, and its name
    lasts only as long as the call stays open: so a run that dies leaves no name behind.
    """

    run: str
    job: int | None
    rank: int | None
    request: Publish | Lookup | Unpublish


def check_size(request: Publish) -> None:
    if len(request.value) > MAX_VALUE_SIZE:
        raise LimitError(
            f"The value of {request.name!r:.80} has {len(request.value):,} bytes, "
            f"and the limit is {MAX_VALUE_SIZE:,}.",
            "Publish where the data can be found.",
        )
