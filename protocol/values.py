"""Users' values, as the opaque bytes that daemons pass on and store."""

from collections.abc import Callable
from typing import Any

import msgpack

from pyrun.protocol.errors import UsageError


def packer() -> Callable[[Any], bytes]:
    """A function that packs values, for one thread. Making it costs more than packing one."""
    pack_plain = msgpack.Packer(default=_plain, unicode_errors="surrogateescape").pack

    def pack_value(value: Any) -> bytes:
        try:
            return pack_plain(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"This value cannot be sent: {error}.",
                "Use None, booleans, 64-bit numbers, str, bytes, and lists and dicts of these; "
                "turn anything else into bytes first, with pickle for example.",
            ) from None

    return pack_value


def pack(value: Any) -> bytes:
    return packer()(value)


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
