"""A request as JSON, for a journal that a later release must be able to read.

Unlike on the wire, fields go by their names, and those that have their default are left out. So a
field may be added freely. One that is renamed or removed needs a migration in `_field_values`.
"""

import base64
from typing import Any

from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record, from_wire, record_class

_NO_DEFAULT = object()


def to_json(value: Any) -> Any:
    if isinstance(value, Record):
        named = zip(value._fields, value._values(), strict=True)
        own = {k: to_json(v) for k, v in named if v != getattr(type(value), k, _NO_DEFAULT)}
        return {"type": value._tag, "fields": own}
    if isinstance(value, dict):
        return {"type": "dict", "items": [[key, to_json(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"type": "bytes", "base64": base64.b64encode(value).decode()}
    return list(map(to_json, value)) if isinstance(value, list | tuple) else value


def from_json(document: Any) -> Record:
    try:
        return from_wire(_as_wire(document))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ProtocolError(f"A stored request cannot be read: {error!r}.") from None


def _as_wire(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_wire, value))
    if not isinstance(value, dict):
        return value
    if value["type"] == "bytes":
        return base64.b64decode(value["base64"])
    if value["type"] == "dict":
        return {key: _as_wire(item) for key, item in value["items"]}
    return [value["type"], *_field_values(record_class(value["type"]), value["fields"])]


def _field_values(kind: type[Record], fields: dict[str, Any]) -> list[Any]:
    if unknown := fields.keys() - set(kind._fields):
        raise KeyError(min(unknown))
    stored = (
        fields[name] if name in fields else to_json(getattr(kind, name)) for name in kind._fields
    )
    return list(map(_as_wire, stored))
