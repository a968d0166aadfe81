"""Consoles: a user's terminal, joined to the pty of a rank's pdb or gdb on that rank's node.

A client calls the head, which passes the call on to the node. A rank has one terminal at a time.
"""

from typing import Literal

from pyrun.protocol.client import TicketMessage
from pyrun.protocol.record import Record

NOBODY_CAME = "Nobody attached"  # The detail of such a failure begins so.
WINDOW = 1 << 16  # Bytes of Shown that may be under way.
PROMPT = b"\x1epyrun\x1e"  # That of a gdb whose answers a program reads.

# Why a rank waits. With "gdb" it is one of --gdb's, and has yet to begin its program.
Reason = Literal["breakpoint", "step", "exception", "gdb"]


# From a client.


class ForRank(Record):
    job: int
    rank: int


class Attach(ForRank):
    """Answered with Opened, any number of Shown, and Closed. Cancelling it leaves the rank."""

    size: tuple[int, int]  # Rows and columns.
    term: str  # $TERM.
    # The client is the job's owner, and has other ranks to turn to. If this one no longer waits,
    # the only answer is Closed.
    in_turn: bool = False
    for_program: bool = False  # A gdb is to have PROMPT, and neither echo nor pages.


class Typed(ForRank):
    data: bytes


class Resized(ForRank):
    size: tuple[int, int]


class Seen(ForRank):
    """Credit for Shown."""

    size: int


# To a client.


class Paused(TicketMessage):
    """To a job's owner: a rank waits for a terminal."""

    job: int
    rank: int
    host: str
    reason: Reason


class Opened(Record):
    host: str
    pid: int
    reason: Reason | None  # None if the rank was running, and gets a gdb.


class Shown(Record):
    data: bytes


class Closed(Record):
    how: Literal["resumed", "ended", "quit"]  # The rank runs on; it or its job ends; gdb was quit.


# From a node to the head. Each call stays open for as long as it is true.


class Waits(ForRank):
    """If no rank of the job gets a terminal, it is answered with Unattended."""

    reason: Reason


class Attended(ForRank):
    pass


class Unattended(Record):
    text: str
    remedy: str = ""
