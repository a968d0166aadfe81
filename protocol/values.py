"""Users' values, as the opaque bytes that daemons pass on and store.

A value travels only if the plain one that arrives says all that it did. Other libraries' types are
known by their names, so that none of those libraries is imported.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgpack

from pyrun.protocol.errors import UsageError

_KEPT_UP_TO = 1 << 20  # A packer never gives its buffer back, so one that grew more is dropped.
_idle_packers: list[msgpack.Packer] = []  # Making one costs more than packing a small value.

_ANYTHING = "turn it into bytes first, with pickle for example."
_USE_PLAIN = (
    f"Use None, booleans, 64-bit numbers, str, bytes, and lists and dicts of these; or {_ANYTHING}"
)
# Exactly these: a subclass may add a mask or a unit, which `tolist` leaves out.
_ARRAYS = {
    *("array.array", "numpy.ndarray", "numpy.memmap", "numpy.matrix"),
    *("torch.Tensor", "torch.Parameter", "jaxlib.ArrayImpl", "cupy.ndarray"),
}
# How to get the built-in value out of a subclass, whatever that overrides.
_BUILT_IN: dict[type, Callable[[Any], Any]] = {
    tuple: list,
    list: list,
    dict: lambda value: dict(value.items()),
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    bytearray: bytes,
}
_EXACT = {*_BUILT_IN, bool, type(None)} - {tuple}


def pack(value: Any) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(default=_plain, strict_types=True, unicode_errors="surrogateescape")
    try:
        data = packer.pack(value)
    except UsageError:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise _refusal(str(error).partition("\n")[0].rstrip(".")) from None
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
    """For all that is not exactly of one of msgpack's own types."""
    kind: type = type(value)
    if kind is tuple:
        return list(value)
    if kind is int:
        raise _refusal("an integer needs more than 64 bits")
    name, *ancestors = _names(kind)
    if name in _ARRAYS or "numpy.generic" in ancestors:
        _check_elements(value)
        items = value.tolist()
        return items if type(items) in _EXACT else _plain(items)  # An array of one object.
    if base := next((base for base in _BUILT_IN if isinstance(value, base)), None):
        if _has_more(value) and "enum.Enum" not in ancestors:
            advice = f"Send {base.__name__}(value), and its attributes beside it"
            raise _loss(f"the attributes of this {kind.__name__}", advice)
        return _BUILT_IN[base](value)
    if name.startswith("pandas.") and hasattr(value, "shape"):
        advice = "Send .to_numpy().tolist() for the values alone"
        raise _loss(f"the labels and types of a pandas {kind.__name__}", advice)
    if "numpy.MaskedArray" in (name, *ancestors):
        raise _loss("the mask of a masked array", "Send its .data and its .mask")
    if _ARRAYS.intersection(ancestors):
        advice = "Send its numbers as a plain array, and the rest, such as a unit, beside them"
        raise _loss(f"what this {kind.__name__} adds to an array", advice)
    raise _refusal(f"it holds a {name.removeprefix('builtins.')}")


@lru_cache(maxsize=64)
def _names(kind: type) -> list[str]:
    """Of the class and its ancestors, each with its package but not its module."""
    return [f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in kind.__mro__]


def _has_more(value: Any) -> bool:
    """Whether an instance of a built-in type's subclass holds more than its items."""
    if getattr(type(value), "n_fields", 0) > getattr(type(value), "n_sequence_fields", 0):
        return True  # As time.struct_time, whose zone is not among its items.
    if getattr(value, "__dict__", None) is value:
        return False  # A dict that offers its items as attributes.
    return bool(object.__getstate__(value))


def _check_elements(array: Any) -> None:
    dtype = getattr(array, "dtype", None)
    kind = getattr(dtype, "kind", "")
    if kind in ("M", "m"):
        advice = 'Send .astype(str), or .astype("int64") with the unit beside it'
        raise _loss(f"the unit of time of {dtype}", advice)
    if getattr(dtype, "names", None):
        raise _loss(
            "the field names of a structured array", "Send a dict with a list for each field"
        )
    if kind == "c" or getattr(dtype, "is_complex", False):
        raise _refusal("it holds complex numbers", f"Send .real and .imag; or {_ANYTHING}")
    if getattr(dtype, "char", "") == "g":
        raise _loss("the precision of a longdouble", "Round it with .astype(float)")
    if getattr(array, "is_quantized", False):
        raise _loss("the scale of a quantized tensor", "Send .dequantize()")
    if hasattr(array, "is_sparse") and "sparse" in str(array.layout):
        raise _loss("the layout of a sparse tensor", "Send .to_dense()")
    if any(getattr(array, "names", ())):
        raise _loss("the names of a tensor's dimensions", "Send .rename(None)")


def _loss(what: str, advice: str) -> UsageError:
    return _refusal(f"{what} would be lost", f"{advice}; or {_ANYTHING}")


def _refusal(cause: str, remedy: str = _USE_PLAIN) -> UsageError:
    return UsageError(f"This value cannot be sent: {cause}.", remedy)
