"""Frames: records as bytes on a stream. No I/O here.

A frame begins with two big-endian 32-bit lengths, of which one is 0. The first is that of a msgpack
record. The second is that of an attachment: the large `data` of a `Bulk` record, which may lie at
any depth in the next record. So large data is never copied to be sent, however many records hold
it, and is copied once as it arrives.
"""

import io
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgpack

from pyrun.protocol.errors import LimitError, ProtocolError
from pyrun.protocol.record import Record, from_wire, to_wire

MAX_FRAME = 1 << 30
_HEADER = struct.Struct("!II")
_WORTH_ATTACHING = 1 << 14  # Bytes.


class Bulk(Record):
    """A record with a field `data: bytes`, which may be large."""


def reuse_large_buffers() -> None:
    """Have malloc keep blocks the size of large frames, and not map fresh pages for each one.

    glibc raises its thresholds to the size of the largest block that was freed.
    """
    bytes(8 << 20)


def pack(record: Record) -> bytes:
    """A record as plain msgpack, without a frame."""
    return _pack(record, to_wire)


def unpack(data: bytes) -> Record:
    return from_wire(_unpack(data))


def encode(record: Record) -> list[bytes]:
    """A record's frames, as pieces to be written in turn. Large data is among them as it is."""
    pieces: list[bytes] = []
    body = _pack(record, partial(_detach, pieces))
    size = len(body) + sum(map(len, pieces[1::2])) if pieces else len(body)
    if size > MAX_FRAME:
        raise _too_large(size)
    pieces.append(_HEADER.pack(len(body), 0) + body)
    return pieces


def _detach(pieces: list[bytes], record: Any) -> list[Any]:
    """A record's array, with the number of an attachment in place of large data."""
    fields = to_wire(record)
    if isinstance(record, Bulk):
        place = record._fields.index("data") + 1
        data = fields[place]
        if len(data) > MAX_FRAME:
            raise _too_large(len(data))
        if len(data) >= _WORTH_ATTACHING:
            fields[place] = msgpack.ExtType(0, (len(pieces) // 2).to_bytes(4))
            pieces += _HEADER.pack(0, len(data)), data
    return fields


def _too_large(size: int) -> LimitError:
    return LimitError(
        f"A message of {size:,} bytes passes the limit of {MAX_FRAME:,}.",
        "Pass large data in files.",
    )


class FrameReader:
    """Turns a stream's bytes, cut anywhere, into records."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._arriving: io.BytesIO | None = None  # An attachment.
        self._attachments: list[bytes] = []  # Of the next record.
        self._room = MAX_FRAME
        self.missing = _HEADER.size  # No frame is complete before this many more bytes.

    def feed(self, data: bytes) -> Iterator[Record]:
        """Each record that `data` completes. Raises ProtocolError, after which it is of no use."""
        if len(data) < self.missing:
            (self._arriving.write if self._arriving else self._pieces.append)(data)
            self.missing -= len(data)
            return
        start = 0
        if self._arriving:
            start = self.missing
            self._arriving.write(memoryview(data)[:start])
            self._attachments.append(self._arriving.getvalue())
            self._arriving = None
        elif self._pieces:
            data = b"".join([*self._pieces, data])
        self._pieces = []
        while (end := start + _HEADER.size) <= len(data):
            body, attached = _HEADER.unpack_from(data, start)
            if body + attached > self._room:
                raise ProtocolError(f"A frame of {body + attached:,} bytes passes the limit.")
            if attached and (body or attached < _WORTH_ATTACHING):
                raise ProtocolError("A frame is neither a record nor an attachment.")
            self._room -= attached
            content, end = end, end + body + attached
            if end > len(data):
                if attached:
                    # BytesIO fills these very bytes, and hands them back without a copy.
                    self._arriving, start = io.BytesIO(bytes(attached)), len(data)
                    self._arriving.write(memoryview(data)[content:])
                break
            start = end
            if attached:
                self._attachments.append(data[content:end])
            else:
                yield from_wire(self._fields(data[content:end]))
        if start < len(data):
            self._pieces.append(data[start:])
        self.missing = end - len(data)

    def _fields(self, body: bytes) -> Any:
        if not self._attachments:
            return _unpack(body)
        attachments, self._attachments, self._room = self._attachments, [], MAX_FRAME
        return _unpack(body, lambda _, number: attachments[int.from_bytes(number)])


def _pack(record: Record, flatten: Callable[[Any], list[Any]]) -> bytes:
    # The buffer grows as needed. Its default size makes the heap grow and shrink for each message.
    return msgpack.packb(  # type: ignore[call-arg]  # The stubs are older than buf_size.
        record, default=flatten, unicode_errors="surrogateescape", buf_size=512
    )


def _unpack(data: bytes, attachment: Callable[[int, bytes], Any] = msgpack.ExtType) -> Any:
    try:
        return msgpack.unpackb(
            data, strict_map_key=False, unicode_errors="surrogateescape", ext_hook=attachment
        )
    except (ValueError, TypeError, IndexError) as error:
        raise ProtocolError(f"A frame is not msgpack: {error}.") from None
