"""libpmix's structures and codes on 64-bit Linux, and their translation to and from Python.

They are the same in PMIx 3 to 6. Whatever is read is copied at once, since libpmix frees it after
the upcall. Whatever is written lives in an `Arena`, so that none of libpmix's constructors, which
do differ between versions, is needed.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from itertools import count, takewhile
from typing import Any, TypeVar

from pyrun.protocol.pmix import Proc
from pyrun.protocol.text import decode, encode

SUCCESS = 0
ERROR = -1
ERR_EXISTS = -11
ERR_NO_PERMISSIONS = -23
ERR_TIMEOUT = -24
ERR_UNREACH = -25
ERR_BAD_PARAM = -27
ERR_OUT_OF_RESOURCE = -29
ERR_NOT_FOUND = -46
ERR_NOT_SUPPORTED = -47
OPERATION_SUCCEEDED = -157  # Done at once: no completion will follow.

BOOL = 1
STRING = 3
SIZE = 4
UINT16 = 13
UINT32 = 14
PROC = 22
INFO = 24
BYTE_OBJECT = 27
DATA_ARRAY = 39
PROC_RANK = 40

RANGE_LOCAL, RANGE_NAMESPACE, RANGE_GLOBAL = 2, 3, 5
PERSIST_INDEF, PERSIST_FIRST_READ, PERSIST_PROC = 0, 1, 2
GROUP_CONSTRUCT = 0

_INFO_ARRAY_END = 2
# The whole numbers among the type codes, by how they are stored.
_NUMBERS: dict[int, Any] = {
    code: kind
    for kind, codes in {
        ctypes.c_uint8: (BOOL, 2, 12, 30, 32, 33),
        ctypes.c_int8: (7,),
        ctypes.c_uint16: (UINT16,),
        ctypes.c_int16: (8,),
        ctypes.c_uint32: (11, UINT32, PROC_RANK),
        ctypes.c_int32: (5, 6, 9, 20),
        ctypes.c_uint64: (SIZE, 15),
        ctypes.c_int64: (10,),
    }.items()
    for code in codes
}


class ProcStruct(ctypes.Structure):
    _fields_ = [("nspace", c_char * 256), ("rank", c_uint32)]


class ValueStruct(ctypes.Structure):
    _fields_ = [("type", c_uint16), ("data", c_uint64 * 3)]


class InfoStruct(ctypes.Structure):
    _fields_ = [("key", c_char * 512), ("flags", c_uint32), ("value", ValueStruct)]


class DataArrayStruct(ctypes.Structure):
    _fields_ = [("type", c_uint16), ("size", c_size_t), ("array", c_void_p)]


class PdataStruct(ctypes.Structure):
    _fields_ = [("proc", ProcStruct), ("key", c_char * 512), ("value", ValueStruct)]


class AppStruct(ctypes.Structure):
    _fields_ = [
        ("cmd", c_char_p),
        ("argv", c_void_p),
        ("env", c_void_p),
        ("cwd", c_char_p),
        ("maxprocs", c_int),
        ("info", c_void_p),
        ("ninfo", c_size_t),
    ]


class DataBufferStruct(ctypes.Structure):
    _fields_ = [
        ("base_ptr", c_void_p),
        ("pack_ptr", c_void_p),
        ("unpack_ptr", c_void_p),
        ("bytes_allocated", c_size_t),
        ("bytes_used", c_size_t),
    ]


class QueryStruct(ctypes.Structure):
    _fields_ = [("keys", c_void_p), ("qualifiers", c_void_p), ("nqual", c_size_t)]


ReleaseCallback = ctypes.CFUNCTYPE(None, c_void_p)
OpCallback = ctypes.CFUNCTYPE(None, c_int, c_void_p)
SpawnCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
# A status, an array and its length, and the caller's own pointer.
ArrayCallback = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
# The same, for an array that libpmix borrows until it calls the release function.
LoanCallback = ctypes.CFUNCTYPE(
    None, c_int, c_void_p, c_size_t, c_void_p, ReleaseCallback, c_void_p
)

Attribute = tuple[str, int, Any]  # Key, type code and value. A DATA_ARRAY's is (type, items).
Values = dict[str, int | str | bytes | None]

_Struct = TypeVar("_Struct", bound=ctypes.Structure)


def read_text(text: bytes | None) -> str:
    return decode(text or b"")


def namespace(name: str) -> bytes:
    """A name at its full width: libpmix may copy the whole array."""
    return encode(name).ljust(256, b"\0")


def proc_struct(proc: Proc) -> ProcStruct:
    return ProcStruct(encode(proc[0]), proc[1])


def read_array(kind: type[_Struct], address: int | None, length: int) -> list[_Struct]:
    """Views, which last no longer than the upcall."""
    return list((kind * length).from_address(address)) if address else []


def read_procs(address: int | None, length: int) -> list[Proc]:
    return [(decode(proc.nspace), proc.rank) for proc in read_array(ProcStruct, address, length)]


def read_proc(address: int) -> Proc:
    return read_procs(address, 1)[0]


def read_bytes(address: int | None, length: int) -> bytes:
    return ctypes.string_at(address, length) if address else b""


def read_strings(address: int | None) -> list[str]:
    if not address:
        return []
    array = ctypes.cast(address, ctypes.POINTER(c_char_p))
    return list(map(decode, takewhile(lambda text: text is not None, (array[i] for i in count()))))


def read_values(address: int | None, length: int) -> Values:
    """An array of infos. A value that is no number, string or bytes is read as None."""
    infos = read_array(InfoStruct, address, length)
    return {decode(info.key): _read_value(info.value) for info in infos}


def _read_value(value: ValueStruct) -> int | str | bytes | None:
    if value.type in _NUMBERS:
        return int(_NUMBERS[value.type].from_buffer(value.data).value)
    if value.type == STRING:
        return read_text(c_char_p(value.data[0]).value)
    if value.type == BYTE_OBJECT:
        return read_bytes(value.data[0], value.data[1])
    return None


class Arena:
    """Memory for libpmix to read, which lasts as long as this object."""

    def __init__(self) -> None:
        self._blocks: list[Any] = []

    def bytes(self, data: bytes) -> int:
        return self._keep(ctypes.create_string_buffer(data))

    def infos(self, attributes: Sequence[Attribute]) -> int:
        infos = (InfoStruct * len(attributes))()
        for info, (key, kind, value) in zip(infos, attributes, strict=True):
            info.key = encode(key)
            self.store(info.value, kind, value)
        if attributes:
            infos[-1].flags = _INFO_ARRAY_END
        return self._keep(infos)

    def store(self, target: ValueStruct, kind: int, value: Any) -> None:
        target.type = kind
        if isinstance(value, ValueStruct):  # It is libpmix's own.
            target.data = value.data
        elif kind == STRING:
            target.data[0] = self.bytes(encode(value))
        elif kind == BYTE_OBJECT:
            target.data[0] = value.give() if isinstance(value, Gift) else self.bytes(value)
            target.data[1] = len(value)
        elif kind == PROC:
            target.data[0] = self._procs([value])
        elif kind == DATA_ARRAY:
            item_kind, items = value
            array = self.infos(items) if item_kind == INFO else self._procs(items)
            target.data[0] = self._keep(DataArrayStruct(item_kind, len(items), array))
        else:
            _NUMBERS[kind].from_buffer(target.data).value = value

    def _procs(self, procs: Sequence[Proc]) -> int:
        return self._keep((ProcStruct * len(procs))(*map(proc_struct, procs)))

    def _keep(self, block: Any) -> int:
        self._blocks.append(block)
        return ctypes.addressof(block)


class Gift(bytes):
    """Bytes that libpmix will pass to free() itself."""

    def give(self) -> int:
        address: int = ctypes.CFUNCTYPE(c_void_p, c_size_t)(("malloc", ctypes.CDLL(None)))(
            len(self)
        )
        ctypes.memmove(address, self, len(self))
        return address
