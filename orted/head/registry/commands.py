"""Carries out one request's commands on the store. protocol/registry.py lists their forms."""

from collections.abc import Callable, Collection, Container
from typing import Any

import msgpack

from pyrun.orted.head.registry.query import Budget, Found, Match, Query, find, read
from pyrun.orted.head.registry.store import NOBODY, Owner, Store, check_name, identity
from pyrun.protocol.errors import (
    AccessError,
    AlreadyExistsError,
    LimitError,
    NotFoundError,
    ProtocolError,
    PyrunError,
    UsageError,
)
from pyrun.protocol.registry import (
    JOB_SEGMENT_PREFIX,
    MAX_NAME_LENGTH,
    MAX_VALUE_SIZE,
    UNIVERSE_SEGMENT,
)

_pack_count = msgpack.Packer(buf_size=16).pack  # type: ignore[call-arg]  # Newer than the stubs.


def owner_for(caller: Owner, lifetime: object, segment: str) -> Owner:
    if lifetime == "rank":
        return caller
    if lifetime == "job":
        return caller[0], None
    if lifetime != "universe":
        raise UsageError(f"There is no lifetime {lifetime!r:.80}.", "Use rank, job or universe.")
    if segment.startswith(JOB_SEGMENT_PREFIX):
        raise UsageError(
            f"Nothing in the segment {segment!r} can outlast its job.",
            "Use a segment of your own for what is to persist.",
        )
    return NOBODY


def check_segment(name: object, built_in: Container[str]) -> str:
    segment = check_name("segment's name", name)
    if segment.startswith(JOB_SEGMENT_PREFIX) and segment not in built_in:
        raise NotFoundError(
            f"There is no segment {segment!r}.",
            f"Names that begin with {JOB_SEGMENT_PREFIX!r} belong to jobs, until they end.",
        )
    return segment


def count_in(value: bytes) -> int | None:
    try:
        count = msgpack.unpackb(value) if len(value) <= 9 else None
    except ValueError:
        return None
    return count if type(count) is int else None


def full(limit: int) -> LimitError:
    return LimitError(
        f"The registry is full: it holds at most {limit:,} bytes.",
        "Delete what is no longer needed; `pyorted registry dump` shows what takes the room.",
    )


class Transaction:
    """The commands of one request. Whoever runs it commits the store afterwards, or undoes it."""

    def __init__(
        self, store: Store, caller: Owner, built_in: Collection[str], room: int, limit: int
    ) -> None:
        self.deleted_segments: set[str] = set()
        self._store = store
        self._caller = caller
        self._built_in = built_in
        self._room = max(room, store.size)  # What the store may grow to.
        self._limit = limit
        self._budget = Budget()
        self._owners: dict[tuple[str, str], Owner] = {}

    def run(self, commands: Any) -> list[Any]:
        if type(commands) is not list:
            raise ProtocolError("The registry's commands must be a list.")
        results: list[Any] = []
        store = self._store
        try:
            for command in commands:
                try:
                    method, length = _COMMANDS[command[0]]
                except (TypeError, LookupError):
                    raise ProtocolError(f"The registry has no command {command!r:.80}.") from None
                if type(command) is not list or len(command) != length:
                    raise ProtocolError(f"A {command[0]} command has the wrong fields.")
                store.command += 1
                results.append(method(self, *command[1:]))
        except PyrunError as error:
            if len(commands) == 1:
                raise
            where = f"Command {len(results) + 1} of {len(commands)} failed, so none took effect."
            raise type(error)(f"{where} {error.message}", error.remedy) from None
        return results

    def put(self, segment: Any, tokens: Any, values: Any, overwrite: Any, lifetime: Any) -> None:
        owner = self._owner(segment, lifetime)
        if type(values) is not dict or not values:
            raise UsageError("A put needs a dict of one or more keys and their values.")
        store = self._store
        entry = store.entry(segment, identity(tokens))
        for key, value in values.items():
            if type(key) is not str or not 0 < len(key) <= MAX_NAME_LENGTH:
                check_name("key", key)
            if type(value) is not bytes:
                raise ProtocolError("A value of the registry must arrive packed.")
            if len(value) > MAX_VALUE_SIZE:
                raise LimitError(
                    f"The value of {key!r} has {len(value):,} bytes, "
                    f"and the limit is {MAX_VALUE_SIZE:,}.",
                    "Split it, or store the name of a file.",
                )
            if not overwrite and key in entry.cells:
                raise AlreadyExistsError(
                    f"The entry {list(entry.tokens)} of {segment!r} already has the key {key!r}."
                )
            store.write(entry, key, (value, owner))
        if store.size > self._room:
            raise full(self._limit)

    def increment(self, segment: Any, tokens: Any, key: Any, by: Any, lifetime: Any) -> int:
        owner = self._owner(segment, lifetime)
        if type(by) is not int:
            raise UsageError(f"A counter changes by an integer, not by {by!r:.80}.")
        store = self._store
        entry = store.entry(segment, identity(tokens))
        total = by
        if cell := entry.cells.get(check_name("key", key)):
            count, owner = count_in(cell[0]), cell[1]
            if count is None:
                raise UsageError(
                    f"The key {key!r} of the entry {list(entry.tokens)} is not an integer.",
                    "Put an integer there first, or count under another key.",
                )
            total += count
        if not -(1 << 63) <= total < 1 << 63:
            raise LimitError(f"The counter {key!r} would need more than 64 bits.")
        store.write(entry, key, (_pack_count(total), owner))
        if store.size > self._room:
            raise full(self._limit)
        return total

    def get(self, segment: Any, terms: Any, limit: Any, required: Any) -> list[Found]:
        if type(segment) is not str or segment not in self._store.segments:
            check_segment(segment, self._built_in)
        matches = self._matches(segment, terms, limit)
        if required and not matches:
            raise NotFoundError(f"No entry of {segment!r} matches: {Query(terms)}.")
        return read(matches, self._budget)

    def take(self, segment: Any, terms: Any, limit: Any) -> list[Found]:
        matches = self._matches(self._writable(segment), terms, limit)
        found = read(matches, self._budget)
        self._remove(matches)
        return found

    def delete(self, segment: Any, terms: Any) -> int:
        matches = self._matches(self._writable(segment), terms, None)
        self._remove(matches)
        return len(matches)

    def delete_segment(self, segment: Any) -> None:
        if self._writable(segment) in self._built_in:
            raise AccessError(
                f"The segment {segment!r} lasts as long as its job.", "Delete its entries instead."
            )
        if found := self._store.segments.get(segment):
            self._budget.step(len(found.entries))
        self._store.clear(segment)
        self.deleted_segments.add(segment)

    def segments(self) -> list[str]:
        used = (name for name, segment in self._store.segments.items() if segment.size)
        return self._listing({*self._built_in, *used})

    def tokens(self, segment: Any) -> list[str]:
        found = self._store.segments.get(check_segment(segment, self._built_in))
        entries = found.entries.values() if found else ()
        self._budget.step(len(entries))
        return self._listing({token for entry in entries if entry.cells for token in entry.tokens})

    def _listing(self, names: set[str]) -> list[str]:
        self._budget.answer(3 * len(names) + len("".join(names).encode(errors="replace")))
        return sorted(names)

    def _matches(self, segment: str, terms: Any, limit: Any) -> list[Match]:
        if limit is not None and (type(limit) is not int or not 0 <= limit < 1 << 63):
            raise UsageError(f"A limit must be a number of entries, not {limit!r:.80}.")
        return find(self._store.segments.get(segment), terms, limit, self._budget)

    def _remove(self, matches: list[Match]) -> None:
        for entry, keys in matches:
            for key in list(keys):
                self._store.write(entry, key, None)

    def _writable(self, segment: object) -> str:
        if segment == UNIVERSE_SEGMENT:
            raise AccessError(
                f"The segment {UNIVERSE_SEGMENT!r} is the head's, and read-only.",
                "Write to the job's segment, or to one of your own.",
            )
        return check_segment(segment, self._built_in)

    def _owner(self, segment: Any, lifetime: Any) -> Owner:
        """Whose a new value is. A compound asks the same over and over, so it is remembered."""
        try:
            return self._owners[segment, lifetime]
        except (KeyError, TypeError):
            pass
        owner = owner_for(self._caller, lifetime, self._writable(segment))
        self._owners[segment, lifetime] = owner
        return owner


_COMMANDS: dict[str, tuple[Callable[..., Any], int]] = {
    "put": (Transaction.put, 6),
    "increment": (Transaction.increment, 6),
    "get": (Transaction.get, 5),
    "take": (Transaction.take, 4),
    "delete": (Transaction.delete, 3),
    "delete_segment": (Transaction.delete_segment, 2),
    "segments": (Transaction.segments, 1),
    "tokens": (Transaction.tokens, 2),
}
