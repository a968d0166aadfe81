"""Users' values, as the opaque bytes that daemons pass on and store."""

from typing import Any

import msgpack

from pyrun.protocol.errors import UsageError

_KEPT_UP_TO = 1 << 20  # A packer never gives its buffer back, so one that grew more is dropped.
_idle_packers: list[msgpack.Packer] = []  # Making one costs more than packing a small value.


def pack(value: Any) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(default=_plain, unicode_errors="surrogateescape")
    try:
        data = packer.pack(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"This value cannot be sent: {str(error).rstrip('.')}.",
            "Use None, booleans, 64-bit numbers, str, bytes, and lists and dicts of these; "
            "turn anything else into bytes first, with pickle for example.",
        ) from None
    if len(data) <= _KEPT_UP_TO:
        _idle_packers.append(packer)
    return data


def unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogateescape")
    except TypeError:  # A dict's key was a tuple, and as a list it cannot be one.
        return msgpack.unpackb(
            data,
            strict_map_key=False,
            unicode_errors="surrogateescape",
            object_pairs_hook=lambda pairs: {_hashable(key): value for key, value in pairs},
        )


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # The numbers and arrays of NumPy and PyTorch.
        return value.tolist()
    if isinstance(value, int):
        raise OverflowError("an integer needs more than 64 bits")
    raise TypeError(f"it holds a {type(value).__name__}")
