"""Queries: which entries, and which of their keys, a request is about.

In a token or key of a query, `*` stands for any text and `?` for any one character, unless a
backslash comes first. Brackets mean nothing: `node[01-04]` is an ordinary token.
"""

import fnmatch
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from pyrun.orted.head.registry.store import Entry, Segment, Tokens, check_name
from pyrun.protocol import values
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.registry import MAX_MESSAGE_SIZE, MAX_STEPS

MAX_TERMS = 10_000
_FRAMING = 8  # What msgpack adds to a name or a value, roughly.

_NO_MORE: list[Any] = [None, [], None, []]  # A query's terms after its first, if it has none.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Match = tuple[Entry, Collection[str]]  # With those of its keys that are wanted.
# An entry as it is sent: its tokens, and some of its values.
Found = tuple[Tokens, dict[str, bytes]]


class Budget:
    """What one request may still spend. The head does nothing else meanwhile, for any job."""

    __slots__ = ("size", "steps")

    def __init__(self, steps: float = MAX_STEPS, size: float = MAX_MESSAGE_SIZE) -> None:
        self.steps = steps
        self.size = size

    def step(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise LimitError(
                f"The request would look at more than {MAX_STEPS:,} entries, tokens and keys.",
                "Name a token without wildcards, or split the request.",
            )

    def answer(self, size: int) -> None:
        self.size -= size
        if self.size < 0:
            raise LimitError(
                f"The answer would be larger than the limit of {MAX_MESSAGE_SIZE >> 20} MiB.",
                "Ask for fewer entries or keys, or subscribe with existing=True to get them all.",
            )


class Names:
    """A list of names and patterns."""

    __slots__ = ("patterns", "plain")

    def __init__(self, what: str, names: Any) -> None:
        if type(names) is not list:
            raise UsageError(f"The {what}s of a query must be a list.")
        if len(names) > MAX_TERMS:
            raise LimitError(f"A query lists {len(names)} {what}s, and the limit is {MAX_TERMS}.")
        self.plain: set[str] = set()
        self.patterns: list[Callable[[str], object]] = []
        for name in names:
            check_name(what, name)
            if "*" in name or "?" in name:
                bracketed = re.sub(r"\\([*?])|(\[)", r"[\1\2]", name)
                self.patterns.append(re.compile(fnmatch.translate(bracketed)).match)
            else:
                self.plain.add(name)

    def covers(self, name: str) -> bool:
        return name in self.plain or any(match(name) for match in self.patterns)

    def any_in(self, names: Tokens) -> bool:
        return any(map(self.covers, names))

    def all_in(self, names: Tokens) -> bool:
        if not self.plain.issubset(names):
            return False
        return not self.patterns or all(any(map(match, names)) for match in self.patterns)


class Query:
    __slots__ = ("_all", "_any", "_cost", "_keys", "_none", "_terms", "conditions")

    def __init__(self, terms: Any) -> None:
        if type(terms) is not list or len(terms) != 5 or type(terms[4]) is not list:
            raise UsageError("A query must list all of, any of, none of, keys and conditions.")
        all_of, any_of, none_of, keys, where = self._terms = terms
        self._all = Names("token", all_of)
        self._any = None if any_of is None else Names("token", any_of)
        self._none = Names("token", none_of) if none_of else None
        self._keys = None if keys is None else Names("key", keys)
        self.conditions = list(map(_condition, where))
        self._cost = 1 + len(where) + len(self._all.patterns)
        for names in (self._any, self._none):
            self._cost += len(names.patterns) if names else 0

    @property
    def anchor(self) -> str | None:
        """A token that every match has."""
        return min(self._all.plain, default=None)

    def __str__(self) -> str:
        labels = ("all of", "any of", "none of", "keys")
        parts = [
            f"{label} {', '.join(names)}"
            for label, names in zip(labels, self._terms, strict=False)
            if names
        ]
        parts += [f"{key} {op} {values.unpack(value)!r}" for key, op, value in self._terms[4]]
        return "; ".join(parts) or "everything"

    def wants_tokens(self, tokens: Tokens) -> bool:
        return (
            self._all.all_in(tokens)
            and (self._any is None or self._any.any_in(tokens))
            and (self._none is None or not self._none.any_in(tokens))
        )

    def wants_key(self, key: str) -> bool:
        return self._keys is None or self._keys.covers(key)

    def matches(self, segment: Segment | None, budget: Budget) -> Iterator[Match]:
        """Each entry that has a wanted key, with those keys, oldest first."""
        for entry in self._candidates(segment, budget) if segment else ():
            budget.step(self._cost)
            if not self.wants_tokens(entry.tokens):
                continue
            if self.conditions and not all(holds(entry) for holds in self.conditions):
                continue
            if keys := self._keys_of(entry, budget):
                yield entry, keys

    def _candidates(self, segment: Segment, budget: Budget) -> Iterable[Entry]:
        by_token = segment.by_token
        if self._all.plain:
            return min([by_token.get(token, ()) for token in self._all.plain], key=len)
        if self._any and not self._any.patterns:
            union = {entry for token in self._any.plain for entry in by_token.get(token, ())}
            budget.step(len(union))
            return sorted(union, key=operator.attrgetter("serial"))
        return segment.entries.values()

    def _keys_of(self, entry: Entry, budget: Budget) -> Collection[str]:
        wanted, cells = self._keys, entry.cells
        if wanted is None:
            return cells
        if len(wanted.plain) == 1 and not wanted.patterns:
            return [key for key in wanted.plain if key in cells]
        budget.step(len(cells) * (1 + len(wanted.patterns)))
        return list(filter(wanted.covers, cells))


def find(segment: Segment | None, terms: Any, limit: int | None, budget: Budget) -> list[Match]:
    # One token is by far the most common query, and making a Query would take most of its time.
    if segment and type(terms) is list and terms[1:] == _NO_MORE and type(terms[0]) is list:
        token = terms[0][0] if len(terms[0]) == 1 else None
        if type(token) is str and "*" not in token and "?" not in token:
            entries = segment.by_token.get(token)
            if entries and (limit is None or len(entries) <= limit):
                budget.step(len(entries))
                return [(entry, entry.cells) for entry in entries if entry.cells]
    return list(islice(Query(terms).matches(segment, budget), limit))


def read(matches: Iterable[Match], budget: Budget) -> list[Found]:
    """What is sent of entries."""
    found = []
    for entry, keys in matches:
        cells, sent, size = entry.cells, {}, entry.length + _FRAMING
        for key in keys:
            value = sent[key] = cells[key][0]
            size += len(key) + len(value) + _FRAMING
        budget.answer(size)
        found.append((entry.tokens, sent))
    return found


def _condition(term: Any) -> Callable[[Entry], bool]:
    match term:
        case [str(key), str(op), bytes(packed)] if op in _OPERATORS:
            compare, wanted = _OPERATORS[op], values.unpack(packed)
        case _:
            raise UsageError(
                "A condition must be a key, an operator and a value.",
                f"The operators are {', '.join(_OPERATORS)}.",
            )

    def holds(entry: Entry) -> bool:
        try:
            return key in entry.cells and compare(values.unpack(entry.cells[key][0]), wanted)
        except (TypeError, ValueError):  # Text is neither less nor more than a number.
            return False

    return holds
