"""The registry's requests, all addressed to the head, its answers, and its limits.

Commands and events are plain msgpack arrays inside one bytes field, not records: there are many
to a message, and the daemons on the way need not look at them. A stored value is packed again,
by `values.pack`.

    command                                               result
    ["put", segment, tokens, {key: value}, overwrite, lifetime]   None
    ["increment", segment, tokens, key, by, lifetime]             the new count
    ["get", segment, query, limit, required]                      [entry, ...]
    ["take", segment, query, limit]                               [entry, ...], now deleted
    ["delete", segment, query]                                    how many entries it touched
    ["delete_segment", segment]                                   None
    ["segments"]                                                  [name, ...]
    ["tokens", segment]                                           [token, ...]

    query    [all of, any of, none of, keys, [[key, operator, value], ...]]
             where `any of` and `keys` are None to ask nothing
    entry    [tokens, {key: value}]
    event    [kind, tokens, {key: value}, job, rank]
    firing   [[count, ...], [entry, ...]]
"""

from typing import Any, Literal

from pyrun.protocol.names import Lifetime
from pyrun.protocol.record import Record

UNIVERSE_SEGMENT = "universe"
JOB_SEGMENT_PREFIX = "job/"

MAX_NAME_LENGTH = 1024  # Of a segment, token, key or trigger.
MAX_VALUE_SIZE = 1 << 20
MAX_MESSAGE_SIZE = 32 << 20  # Of one request, and of its answer.
MAX_TOTAL_SIZE = 1 << 30
MAX_STEPS = 5_000_000  # Entries, tokens and keys that one request may look at.
MAX_BACKLOG = 64 << 20  # Of events that a subscriber has yet to be sent.

# A subscriber is sent more while it has acknowledged all but this many bytes.
WINDOW = 256 << 10

EventKind = Literal["added", "changed", "deleted", "subscribed"]


def job_segment(job: int) -> str:
    return f"{JOB_SEGMENT_PREFIX}{job}"


class Execute(Record):
    """Carries out all of the commands, or none. Answered with Results."""

    commands: bytes


class Results(Record):
    results: bytes  # One for each command.


class Subscribe(Record):
    """Answered with Notices of events: at once, if only an empty one, and then as they come.

    With no kinds, it ends after the existing entries: that is how to read more than fits an answer.
    """

    segment: str
    query: Any
    kinds: list[EventKind]
    existing: bool = False  # Begin with an "added" event for each entry that is there.


class WatchTrigger(Record):
    """Answered as Subscribe is, with Notices of firings. The trigger may come later."""

    segment: str
    name: str
    attached: list[Any] = []  # Queries, whose entries come with each firing.


class Notices(Record):
    subscription: int
    notices: list[bytes]


class Acknowledge(Record):
    """The subscriber has dealt with this many more bytes of notices. Sent without a call id."""

    subscription: int
    size: int


class Counter(Record):
    """An integer that a trigger watches: a key of the entry that has exactly these tokens."""

    tokens: list[str] | str
    key: str
    at_least: int | None = None
    at_most: int | None = None


class AddTrigger(Record):
    """It fires when each counter is within its levels, and those without levels are all equal."""

    segment: str
    name: str
    counters: list[Counter]
    once: bool = True
    lifetime: Lifetime = "job"


class CancelTrigger(Record):
    segment: str
    name: str


class Describe(Record):
    """Answered with Description."""

    segment: str | None = None  # None is all.


class SegmentSize(Record):
    name: str
    entries: int
    size: int  # In bytes, as they count towards MAX_TOTAL_SIZE.


class TriggerState(Record):
    segment: str
    name: str
    counters: list[Counter]
    counts: list[int | None]  # None where the counter is not there.
    once: bool
    fired: int
    job: int | None  # With whose end it goes.
    rank: int | None


class SubscriptionState(Record):
    id: int
    segment: str
    trigger: str | None
    queries: list[str]  # In words.
    job: int | None
    rank: int | None
    backlog: int  # Bytes that it has not acknowledged.


class Description(Record):
    size: int
    limit: int
    segments: list[SegmentSize]
    triggers: list[TriggerState]
    subscriptions: list[SubscriptionState]
