"""The rank API's requests: from a rank to its node daemon, and between daemons on its behalf.

A rank names itself in each call. Its values are opaque: see values.py.
"""

from typing import Literal

from pyrun.protocol.frames import Bulk
from pyrun.protocol.record import Record

MAX_KEY_LENGTH = 1024
MAX_VALUE_SIZE = 16 << 20
MAX_STORED = 64 << 20  # Of the values that one rank has put.
MAX_UNREAD = 64 << 20  # Of the messages that wait for one rank.
MAX_GATHERED = 256 << 20  # Of what all ranks bring to one fence or allgather.

Operation = Literal["barrier", "fence", "allgather"]


class Value(Bulk):
    data: bytes


class GetAttributes(Record):
    """Answered with Attributes."""


class Attributes(Record):
    map: Record  # A JobMap, whose module only those ranks import that ask.
    parent: int | None


class GetTopology(Record):
    """Answered with the node's Topology."""


class Put(Bulk):
    key: str
    data: bytes


class Get(Record):
    """Answered with a Value: from the last fence, or else by the node of `source`."""

    source: int
    key: str
    timeout: float | None


class Meet(Bulk):
    """Answered when all ranks have sent one: for an allgather, with a Value that lists theirs."""

    operation: Operation
    collect: bool  # For a fence: send every node what this rank has put.
    data: bytes


class Send(Bulk):
    """Answered once the message waits on the node of `target`."""

    target: int
    tag: int
    data: bytes


class Receive(Record):
    """Answered with a Letter, and stays open. The letter is put back if the call is cancelled."""

    source: int | None
    tag: int | None
    timeout: float | None


class Letter(Bulk):
    serial: int
    source: int
    tag: int
    data: bytes


class Taken(Record):
    """The rank has the letter. Sent without a call id."""

    serial: int


class Abort(Record):
    status: int
    message: str


class AwaitExit(Record):
    """To a rank's node: answered when the rank has exited, after all the messages that it sent."""

    job: int
    rank: int
