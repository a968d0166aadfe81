"""Frames: records as bytes on a stream. No I/O here.

A frame is two big-endian 32-bit lengths, a msgpack record of the first length, and raw bytes of
the second. The raw part is the last field of a `Bulk` record, which msgpack would copy twice more.
"""

import struct
from collections.abc import Iterator
from typing import Any

import msgpack

from pyrun.protocol.errors import LimitError, ProtocolError
from pyrun.protocol.record import Record, from_wire, to_wire

MAX_FRAME = 1 << 30
_HEADER = struct.Struct("!II")


class Bulk(Record):
    """A record whose last field is `data: bytes`, and may be large."""


def reuse_large_buffers() -> None:
    """Have malloc keep blocks the size of large frames, and not map fresh pages for each one.

    glibc raises its thresholds to the size of the largest block that was freed.
    """
    bytes(8 << 20)


def pack(record: Record) -> bytes:
    """A record as plain msgpack, without a frame."""
    return _pack(record)


def unpack(data: bytes) -> Record:
    return from_wire(_unpack(data))


def encode(record: Record) -> tuple[bytes, bytes]:
    """The frame for a record, as two pieces to be written in turn."""
    fields = to_wire(record)
    raw = fields.pop() if isinstance(record, Bulk) else b""
    body = _pack(fields)
    if len(body) + len(raw) > MAX_FRAME:
        raise LimitError(
            f"A message of {len(body) + len(raw):,} bytes passes the limit of {MAX_FRAME:,}.",
            "Pass large data in files.",
        )
    # Zero says that there is no raw part, so an empty one is 1.
    return _HEADER.pack(len(body), len(raw) + isinstance(record, Bulk)) + body, raw


class FrameReader:
    """Turns a stream's bytes, cut anywhere, into records."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._fields: list[Any] | None = None  # Of a record whose raw part is still arriving.
        self.missing = _HEADER.size  # No record is complete before this many more bytes.

    def feed(self, data: bytes) -> Iterator[Record]:
        """Each record that `data` completes. Raises ProtocolError, after which it is of no use."""
        if len(data) < self.missing:
            self._pieces.append(data)
            self.missing -= len(data)
            return
        start = 0
        if self._fields is None:
            data = b"".join([*self._pieces, data])
        else:
            start, fields, self._fields = self.missing, self._fields, None
            yield from_wire([*fields, b"".join([*self._pieces, data[:start]])])
        while True:
            body_start = end = start + _HEADER.size
            if end > len(data):
                break
            body, raw = _HEADER.unpack_from(data, start)
            if body + raw > MAX_FRAME + 1:
                raise ProtocolError(f"A frame of {body + raw:,} bytes passes the limit.")
            end += body
            if end > len(data):
                break
            fields = _unpack(data[body_start:end])
            if raw and type(fields) is list:
                start, end = end, end + raw - 1
                if end > len(data):
                    self._fields = fields
                    break
                fields.append(data[start:end])
            start = end
            yield from_wire(fields)
        self._pieces, self.missing = [data[start:]], end - len(data)


def _pack(value: object) -> bytes:
    # The buffer grows as needed. Its default size makes the heap grow and shrink for each message.
    return msgpack.packb(  # type: ignore[call-arg]  # The stubs are older than buf_size.
        value, default=to_wire, unicode_errors="surrogateescape", buf_size=512
    )


def _unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogateescape")
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"A frame is not msgpack: {error}.") from None
