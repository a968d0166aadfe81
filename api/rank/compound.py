"""The registry's commands as users write them, and the entries that they get back."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from pyrun.client.arguments import several
from pyrun.protocol import values as codec
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.names import Lifetime
from pyrun.protocol.registry import MAX_MESSAGE_SIZE, Execute, Results

# Tokens or keys: a single one, or several.
Words = str | Iterable[str]
# Values that must be equal, or conditions such as ("load", "<", 3).
Conditions = Mapping[str, Any] | Iterable[tuple[str, str, Any]]


class Narrowing(TypedDict, total=False):
    any_of: Words | None
    none_of: Words
    keys: Words | None
    where: Conditions


class Entry(NamedTuple):
    tokens: list[str]  # Sorted.
    values: dict[str, Any]


class Query:
    """The entries that have all of `tokens`, one of `any_of` and none of `none_of`, and whose
    values meet `where`; of their keys, those in `keys`. Tokens and keys may hold `*` and `?`.
    """

    def __init__(
        self,
        tokens: Words = (),
        *,
        any_of: Words | None = None,
        none_of: Words = (),
        keys: Words | None = None,
        where: Conditions = (),
    ) -> None:
        self.terms = [
            words(tokens),
            None if any_of is None else words(any_of),
            words(none_of),
            None if keys is None else words(keys),
            _conditions(where) if where else [],
        ]


class Compound:
    """Commands that `registry.execute` carries out in one round trip, all or none.

    The methods are the registry's own, but return the compound; `execute` returns their results.
    """

    def __init__(self) -> None:
        self._commands: list[tuple[Any, ...]] = []
        self._with_entries: list[int] = []  # The commands whose results are entries.

    def __len__(self) -> int:
        return len(self._commands)

    def put(
        self,
        segment: str,
        tokens: Words,
        values: Mapping[str, Any],
        *,
        overwrite: bool = True,
        lifetime: Lifetime = "job",
    ) -> Self:
        try:
            packed = {key: codec.pack(value) for key, value in values.items()}
        except AttributeError:
            raise UsageError(
                f"A put needs a dict of keys and values, not {values!r:.80}."
            ) from None
        self._commands.append(("put", segment, words(tokens), packed, overwrite, lifetime))
        return self

    def increment(
        self, segment: str, tokens: Words, key: str, by: int = 1, *, lifetime: Lifetime = "job"
    ) -> Self:
        self._commands.append(("increment", segment, words(tokens), key, by, lifetime))
        return self

    def decrement(
        self, segment: str, tokens: Words, key: str, by: int = 1, *, lifetime: Lifetime = "job"
    ) -> Self:
        if not hasattr(by, "__index__"):
            raise UsageError(f"A counter changes by an integer, not by {by!r:.80}.")
        return self.increment(segment, tokens, key, -by, lifetime=lifetime)

    def get(
        self,
        segment: str,
        tokens: Words = (),
        *,
        limit: int | None = None,
        **narrowing: Unpack[Narrowing],
    ) -> Self:
        return self._read("get", segment, _terms(tokens, narrowing), limit, False)

    def require(self, segment: str, tokens: Words = (), **narrowing: Unpack[Narrowing]) -> Self:
        """A get of one entry, which fails the compound with NotFoundError if there is none."""
        return self._read("get", segment, _terms(tokens, narrowing), 1, True)

    def take(
        self,
        segment: str,
        tokens: Words = (),
        *,
        limit: int | None = None,
        **narrowing: Unpack[Narrowing],
    ) -> Self:
        return self._read("take", segment, _terms(tokens, narrowing), limit)

    def delete(self, segment: str, tokens: Words = (), **narrowing: Unpack[Narrowing]) -> Self:
        self._commands.append(("delete", segment, _terms(tokens, narrowing)))
        return self

    def delete_segment(self, segment: str) -> Self:
        self._commands.append(("delete_segment", segment))
        return self

    def segments(self) -> Self:
        self._commands.append(("segments",))
        return self

    def tokens(self, segment: str) -> Self:
        self._commands.append(("tokens", segment))
        return self

    def _read(self, *command: Any) -> Self:
        self._with_entries.append(len(self._commands))
        self._commands.append(command)
        return self

    def _request(self) -> Execute:
        packed = codec.pack(self._commands)
        if len(packed) > MAX_MESSAGE_SIZE:
            raise LimitError(
                f"The request has {len(packed):,} bytes, and the limit is {MAX_MESSAGE_SIZE:,}.",
                "Split it into smaller ones.",
            )
        return Execute(packed)

    def _results(self, answer: Results) -> list[Any]:
        results: list[Any] = codec.unpack(answer.results)
        for index in self._with_entries:
            results[index] = entries(results[index])
        return results


def words(given: Words) -> list[str]:
    if isinstance(given, str):
        return [given]
    try:
        return list(given)
    except TypeError:
        raise UsageError(f"Tokens and keys are strings, not {given!r:.80}.") from None


def unpacked(packed: dict[str, Any]) -> dict[str, Any]:
    for key, value in packed.items():  # It has just come off the wire, and is ours.
        packed[key] = codec.unpack(value)
    return packed


def entries(found: list[Any]) -> list[Entry]:
    make = tuple.__new__  # Entry's own is a Python function, and takes twice as long.
    return [make(Entry, (tokens, unpacked(packed))) for tokens, packed in found]


def _terms(tokens: Words, narrowing: Narrowing) -> list[Any]:
    return Query(tokens, **narrowing).terms if narrowing else [words(tokens), None, (), None, ()]


def _conditions(where: Conditions) -> list[list[Any]]:
    if isinstance(where, Mapping):
        return [[key, "==", codec.pack(value)] for key, value in where.items()]
    terms = several("conditions", where)
    if not all(isinstance(term, tuple | list) and len(term) == 3 for term in terms):
        raise UsageError(
            f"These are not conditions: {terms!r:.80}.",
            'Give a dict of values to equal, or a list such as [("load", "<", 3)].',
        )
    return [[key, operator, codec.pack(value)] for key, operator, value in terms]
