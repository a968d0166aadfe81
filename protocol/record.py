"""Records: the typed values that pyrun passes around, and how they are checked off the wire.

    class Signal(Record):
        job: int
        number: int = 15

A record is written like a frozen dataclass, but its class costs a tenth as much to make, which
every start pays for. Nobody changes one, nor the lists and dicts in it: use `replace`.

On the wire a record is the array `[tag, *fields]`, with a tag such as "tree.Signal". Only records
of this package travel, and their module is imported when the first one arrives. A field may be
None, bool, int, float, str, bytes, a Literal, a record, `Any` (plain msgpack data, unchecked), or
a list, tuple, dict or union of these.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from pyrun.protocol.errors import ProtocolError

_PACKAGE = "pyrun.protocol."
_Check = Callable[[Any], Any]
_by_tag: dict[str, type["Record"]] = {}
_checks_by_class: dict[type, list[_Check]] = {}
_WORTH_COMPILING = 100  # Records of one class.


@dataclass_transform(frozen_default=True)
class Record:
    _fields: ClassVar[tuple[str, ...]] = ()
    _tag: ClassVar[str] = ""
    _whole: ClassVar[Any]  # Gets a record's class, tag and fields.
    _made: ClassVar[Iterator[int]]

    def __init_subclass__(cls) -> None:
        cls._fields += tuple(name for name in cls.__annotations__ if not name.startswith("_"))
        cls._tag = f"{cls.__module__.removeprefix(_PACKAGE)}.{cls.__name__}"
        cls.__match_args__ = cls._fields  # type: ignore[attr-defined, misc]
        cls._whole = operator.attrgetter("__class__", "_tag", *cls._fields)
        cls._made = itertools.count()
        cls.__init__ = Record.__init__  # type: ignore[method-assign]  # Not a base's compiled one.
        if cls.__module__.startswith(_PACKAGE):
            _by_tag[cls._tag] = cls

    def __init__(self, *args: Any, **named: Any) -> None:
        if next(self._made) == _WORTH_COMPILING:
            _compile_init(type(self))
        fields, values = self._fields, self.__dict__
        values.update(zip(fields, args))  # noqa: B905 (the keyword costs a third of a record)
        if named or len(args) != len(fields):
            try:
                for name in fields[len(args) :]:
                    values[name] = named.pop(name) if name in named else getattr(self, name)
            except AttributeError:
                raise TypeError(f"{type(self).__name__} needs {name}") from None
            if named or len(args) > len(fields):
                raise TypeError(f"{type(self).__name__} takes only {', '.join(fields)}")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**dict(zip(self._fields, self._values(), strict=True), **changes))

    def _values(self) -> tuple[Any, ...]:
        values: tuple[Any, ...] = self._whole(self)[2:]
        return values

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._whole(self) == self._whole(other)

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={self.__dict__[name]!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"


def _compile_init(kind: type[Record]) -> None:
    """Give a class the __init__ of a dataclass: several times faster, but slow to make."""
    body = "".join(f"\n    self.{name} = {name}" for name in kind._fields) or " pass"
    made: dict[str, Any] = {}
    exec(f"def __init__(self, {', '.join(kind._fields)}):{body}", made)
    defaults = (getattr(kind, name) for name in kind._fields if hasattr(kind, name))
    made["__init__"].__defaults__ = tuple(defaults)
    kind.__init__ = made["__init__"]  # type: ignore[method-assign]


def to_wire(record: object) -> list[Any]:
    """The array that stands for a record; msgpack calls this for each one it meets."""
    if not isinstance(record, Record):
        raise TypeError(f"a {type(record).__name__} cannot be sent")
    return list(record._whole(record)[1:])


def from_wire(data: Any) -> Record:
    """The record that an array stands for, with every field checked against its annotation."""
    if type(data) is not list or not data or type(data[0]) is not str:
        raise ProtocolError("A message is not a record.")
    kind = _by_tag.get(data[0]) or record_class(data[0])
    checks = _checks_by_class.get(kind)
    if checks is None:
        checks = _checks_by_class[kind] = [_check_for(hint) for hint in _hints(kind)]
    try:
        if len(data) != len(checks) + 1:
            raise ValueError
        return kind(*map(operator.call, checks, data[1:]))
    except (ValueError, RecursionError):
        raise ProtocolError(f"A {kind._tag} message has the wrong fields.") from None


def record_class(tag: str) -> type[Record]:
    module = tag.partition(".")[0]
    if module.isidentifier() and module.isascii() and _PACKAGE + module not in sys.modules:
        try:
            __import__(_PACKAGE + module)
        except ImportError:
            pass
    if tag not in _by_tag:
        raise ProtocolError(f"There is no message called {tag[:80]!r}.")
    return _by_tag[tag]


def _hints(kind: type[Record]) -> list[Any]:
    hints = [kind.__annotations__.get(name, "") for name in kind._fields]
    if any(type(hint) is str for hint in hints):  # Quoted or inherited: the slow way.
        resolved = get_type_hints(kind)
        return [resolved[name] for name in kind._fields]
    return hints


def _check_for(hint: Any) -> _Check:
    """A function that returns its argument as a `hint`, or raises ValueError."""
    origin, args = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if origin in (UnionType, Union):
        return _union(args)
    if origin is Literal:
        return lambda value: value if value in args else _wrong()
    if origin is dict:
        keys, values = map(_each, args)
        return lambda value: (
            dict(zip(keys(list(value)), values(list(value.values())), strict=True))
            if type(value) is dict
            else _wrong()
        )
    if origin is list:
        return _each(args[0])
    if origin is tuple and args[-1] is ...:
        items = _each(args[0])
        return lambda value: tuple(items(value))
    if origin is tuple:
        checks = list(map(_check_for, args))
        return lambda value: (
            tuple(check(item) for check, item in zip(checks, value, strict=True))
            if type(value) is list
            else _wrong()
        )
    if _is_record(hint):
        return lambda value: record if isinstance(record := from_wire(value), hint) else _wrong()
    allowed = _SCALARS[hint]
    return lambda value: value if type(value) in allowed else _wrong()


_SCALARS: dict[Any, set[type]] = {kind: {kind} for kind in (NoneType, bool, int, str, bytes)}
_SCALARS[float] = {float, int}


def _each(hint: Any) -> _Check:
    if hint in _SCALARS:  # Environments and maps are long: no Python call for each item.
        allowed = _SCALARS[hint]
        return lambda value: (
            value if type(value) is list and allowed.issuperset(map(type, value)) else _wrong()
        )
    check = _check_for(hint)
    return lambda value: list(map(check, value)) if type(value) is list else _wrong()


def _union(hints: tuple[Any, ...]) -> _Check:
    scalars = {kind for hint in hints if hint in _SCALARS for kind in _SCALARS[hint]}
    records = tuple(filter(_is_record, hints))
    others = [_check_for(hint) for hint in hints if hint not in _SCALARS and hint not in records]

    def check(value: Any) -> Any:
        if type(value) in scalars:
            return value
        for other in others:
            try:
                return other(value)
            except ValueError:
                continue
        return record if records and isinstance(record := from_wire(value), records) else _wrong()

    return check


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Record)


def _wrong() -> Any:
    raise ValueError
