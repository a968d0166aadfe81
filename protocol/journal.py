"""The format of a journal: lines of JSON, which one writer only ever appends to.

docs/sweeps.md describes it. A line that is not whole, as after a power loss, is passed over.
"""

import json
import os
from collections.abc import Iterator
from typing import IO, Any, Literal

from pyrun.protocol.errors import UsageError

FORMAT = "pyrun-journal"
VERSION = 1
START = b'{"format":"%s"' % FORMAT.encode()
_LONGEST_HEADER = 1 << 22

Kind = Literal["sweep", "universe"]
Entry = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def as_line(entry: Entry) -> bytes:
    return _encode(entry).encode() + b"\n"


def header(kind: Kind, **facts: object) -> Entry:
    return {"format": FORMAT, "version": VERSION, "kind": kind, **facts}


def read_header(file: IO[bytes], path: str, kind: Kind) -> Entry | None:
    """None if the writer never got to the end of it."""
    line = file.readline(_LONGEST_HEADER)
    begun = line.rstrip(b"\0")
    if not line.endswith(b"\n") and (START.startswith(begun) or begun.startswith(START)):
        return None
    match first := _parsed(line):
        case {"format": "pyrun-journal", "version": int(version)} if version > VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this pyrun reads up to {VERSION}.",
                "Upgrade pyrun on this host.",
            )
        case {"format": "pyrun-journal", "kind": str(found)} if found == kind:
            return first
    raise UsageError(f"{path} is not the journal of a {kind}.", "Name another file.")


def entries(file: IO[bytes]) -> Iterator[Entry]:
    """Those after the header."""
    return filter(None, map(_parsed, file))


def _parsed(line: bytes) -> Entry | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def folder_of(path: str) -> str:
    """Where the output of a journal's jobs goes by default."""
    return f"{os.path.splitext(path)[0] if path.endswith('.jsonl') else path}.out"
