"""Shipping files to the nodes, and fetching what ranks wrote there.

The client reads and writes the caller's files, and the head only relays. Files go down as
tree.Files, in step for all nodes. Results are asked for from one node at a time, by calls.
"""

from pyrun.protocol.client import TicketMessage
from pyrun.protocol.job import ShippedFile
from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record

FOLDER_PREFIX = "pyrun-ship-"


# Calls to a node. It removes the shipped files by itself, so all that is in a folder is a result.


class FolderRequest(Record):
    folder: str


class List(FolderRequest):
    """Answered by a Listing."""

    after: str = ""  # The last name of the page before.


class Entry(Record):
    name: str  # Within the folder.
    mode: int  # With the bits that tell a file from a link or an empty folder.
    size: int
    changed: int  # In nanoseconds.
    target: str = ""  # Of a link.


class Listing(Record):
    entries: list[Entry]
    more: bool


class Read(FolderRequest):
    """Answered by Contents."""

    spans: list[tuple[Entry, int, int]]  # With the offset and the length.


class Contents(Record):
    spans: list[ShippedFile | str]  # The data, or why it cannot be read.


class Remove(FolderRequest):
    """These are safe with the caller. The folder goes too, once it is empty."""

    entries: list[Entry]


# To the client.


class Stored(TicketMessage):
    """All nodes of a job have written so many pieces. With 0 they are ready for the first."""

    job: int
    attempt: int
    pieces: int


class Fetch(TicketMessage):
    """The job is over, and waits for Fetched."""

    folders: list[tuple[str, str]]  # Each after its host.


class Answer(TicketMessage):
    number: int
    value: Record | None
    problem: str = ""  # Why there is none, as a clause.


# To the head.


class Piece(TicketMessage):
    """As tree.Files."""

    job: int
    attempt: int
    files: list[ShippedFile]
    last: bool
    problem: str


class Ask(TicketMessage):
    number: int
    host: str
    request: FolderRequest


class Fetched(TicketMessage):
    notes: list[Note]
    problem: str = ""  # If files that should have come back have not.


def kept_in(folder: str) -> str:
    return f"The files that ranks wrote have been kept in {folder}"


def unfetched_in(folder: str) -> str:
    return f"What ranks wrote, unless it has been fetched, is kept in {folder}"


def perhaps_in(name: str) -> str:
    return f"If ranks wrote files there, they are kept in $TMPDIR/{name}"


def size_text(size: float) -> str:
    if size == 1:
        return "1 byte"
    for unit in "bytes", "KiB", "MiB", "GiB", "TiB":
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if unit == "bytes" or size >= 100 else f"{size:.3g} {unit}"
