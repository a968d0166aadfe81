"""The registry's entries: their index, their owners, their size, and a journal to undo by.

An entry is known by its segment and its set of tokens, and lasts while it has a key. Until a
transaction is settled, emptied entries keep their place, so that undoing it keeps their order.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.registry import MAX_NAME_LENGTH

# Job and rank. (job, None) is the job as a whole, and NOBODY is the universe.
Owner = tuple[int | None, int | None]
NOBODY: Owner = (None, None)

Tokens = tuple[str, ...]
Cell = tuple[bytes, Owner]

# What an entry, and each of its tokens and keys, count for besides their text.
ENTRY_OVERHEAD = 256
NAME_OVERHEAD = 128


class Segment:
    __slots__ = ("by_token", "entries", "name", "size")

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0
        self.entries: dict[Tokens, Entry] = {}
        self.by_token: dict[str, dict[Entry, None]] = {}  # Ordered sets, oldest first.


class Entry:
    __slots__ = ("cells", "length", "segment", "serial", "tokens")

    def __init__(self, segment: Segment, tokens: Tokens, serial: int) -> None:
        self.segment = segment
        self.tokens = tokens
        self.serial = serial
        self.length = len("".join(tokens))
        self.cells: dict[str, Cell] = {}


# An entry's key, what it held before and after, and the number of the command that did it.
Change = tuple[Entry, str, Cell | None, Cell | None, int]


def check_name(what: str, name: object) -> str:
    if type(name) is not str or not name:
        raise UsageError(f"A {what} must be a string that is not empty, not {name!r:.80}.")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitError(
            f"A {what} has {len(name)} characters, and the limit is {MAX_NAME_LENGTH}.",
            "Keep long text in a value.",
        )
    return name


def identity(tokens: object) -> Tokens:
    """The form in which a list of tokens names an entry."""
    if type(tokens) is not list or not tokens:
        raise UsageError("An entry needs a list of one or more tokens.")
    for token in tokens:
        if type(token) is not str or not 0 < len(token) <= MAX_NAME_LENGTH:
            check_name("token", token)
    return (tokens[0],) if len(tokens) == 1 else tuple(sorted({*tokens}))


class Store:
    def __init__(self) -> None:
        self.segments: dict[str, Segment] = {}
        self.size = 0
        self.command = 0  # Whoever writes counts this up, to tell its commands apart.
        self._owned: dict[Owner, dict[tuple[Entry, str], None]] = defaultdict(dict)
        self._journal: list[Change] = []
        self._maybe_empty: list[Entry] = []
        self._serials = count()

    def find(self, segment_name: str, tokens: Tokens) -> Entry | None:
        segment = self.segments.get(segment_name)
        return segment.entries.get(tokens) if segment else None

    def entry(self, segment_name: str, tokens: Tokens) -> Entry:
        """The entry with exactly these tokens, which is made if need be."""
        segment = self.segments.get(segment_name)
        if segment is None:
            segment = self.segments[segment_name] = Segment(segment_name)
        entry = segment.entries.get(tokens)
        if entry is None:
            entry = segment.entries[tokens] = Entry(segment, tokens, next(self._serials))
            by_token = segment.by_token
            for token in tokens:
                if token in by_token:
                    by_token[token][entry] = None
                else:
                    by_token[token] = {entry: None}
            self._maybe_empty.append(entry)
        return entry

    def write(self, entry: Entry, key: str, new: Cell | None) -> None:
        """Sets a key, or with None deletes it."""
        cells = entry.cells
        old = cells.get(key)
        self._journal.append((entry, key, old, new, self.command))
        if old is not None and new is not None and old[1] == new[1]:
            cells[key] = new
            growth = len(new[0]) - len(old[0])
        else:
            growth, bare = 0, ENTRY_OVERHEAD + NAME_OVERHEAD * len(entry.tokens) + entry.length
            if old is not None:
                del cells[key], self._owned[old[1]][entry, key]
                growth -= NAME_OVERHEAD + len(key) + len(old[0])
                if not self._owned[old[1]]:
                    del self._owned[old[1]]
                if not cells:
                    growth -= bare
                    self._maybe_empty.append(entry)
            if new is not None:
                growth += NAME_OVERHEAD + len(key) + len(new[0]) + (0 if cells else bare)
                cells[key] = new
                self._owned[new[1]][entry, key] = None
        entry.segment.size += growth
        self.size += growth

    def owns(self, owner: Owner) -> bool:
        return owner in self._owned

    def owners(self) -> Iterator[Owner]:
        return iter(self._owned)

    def release(self, owner: Owner) -> None:
        for entry, key in list(self._owned.get(owner, ())):
            self.write(entry, key, None)

    def clear(self, segment_name: str) -> None:
        if segment := self.segments.get(segment_name):
            for entry in segment.entries.values():
                for key in list(entry.cells):
                    self.write(entry, key, None)

    def commit(self) -> list[Change]:
        """Ends the transaction, and returns what it did."""
        for entry in self._maybe_empty:
            if not entry.cells and entry.tokens in entry.segment.entries:
                self._forget(entry)
        self._maybe_empty.clear()
        changes, self._journal = self._journal, []
        return changes

    def undo(self) -> None:
        """Ends the transaction as if it had never begun."""
        for entry, key, old, _, _ in self._journal[::-1]:
            self.write(entry, key, old)
        self.commit()

    def _forget(self, entry: Entry) -> None:
        segment = entry.segment
        del segment.entries[entry.tokens]
        for token in entry.tokens:
            del segment.by_token[token][entry]
            if not segment.by_token[token]:
                del segment.by_token[token]
        if not segment.entries:
            del self.segments[segment.name]
