"""Bringing back what ranks wrote in their scratch folders, and saying what stays there.

A file is removed from its host only once it is safe here. Small ones come first, so that a limit
of size or time costs as few files as can be.
"""

import itertools
import math
import os
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from queue import SimpleQueue
from typing import TypeVar, cast

from pyrun.client.destination import Destination, with_host
from pyrun.client.pace import FILE_COST, Pace
from pyrun.mappers.gpu_lists import is_scheduled
from pyrun.protocol import ship
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.folder import stays_inside
from pyrun.protocol.job import Shipping, raw
from pyrun.protocol.notices import Note
from pyrun.protocol.phrases import counted
from pyrun.protocol.record import Record
from pyrun.protocol.ship import Entry, size_text

DEFAULT_LIMIT = 4 << 30  # Bytes, from all hosts together.
MAX_FILES = 200_000  # Likewise.
_LISTING_COST = 1 << 17  # Bytes in a full page, roughly.
_SMALL = 1 << 16  # Files up to this size come host by host, many in one answer.
_REMOVED_AT_ONCE = 1000
_NAMED = 3  # Files in a note.

T = TypeVar("T")


class Calls:
    """Calls to the job's hosts, by way of the head. As many are open as the links can bear."""

    def __init__(
        self, ticket: int, send: Callable[[Record], None], answers: SimpleQueue[ship.Answer | None]
    ) -> None:
        self._ticket, self._send, self._answers = ticket, send, answers
        self._numbers = itertools.count()
        self.pace = Pace()

    def each(
        self, requests: Iterable[tuple[T, str, ship.FolderRequest, int]]
    ) -> Iterator[tuple[T, ship.Answer]]:
        """Each request comes with a value to be handed back, its host and its cost in bytes."""
        waiting, asked = iter(requests), deque[tuple[int, T]]()
        early: dict[int, ship.Answer] = {}
        while True:
            while self.pace.has_room and (following := next(waiting, None)):
                value, host, request, cost = following
                asked.append((number := next(self._numbers), value))
                self.pace.sent(cost, time.monotonic())
                self._send(ship.Ask(self._ticket, number, host, request))
            if not asked:
                return
            number, value = asked.popleft()
            while number not in early:
                if not (answer := self._answers.get()):
                    raise DisconnectedError("The job is over.")
                early[answer.number] = answer
            self.pace.answered(time.monotonic())
            yield value, early.pop(number)


class _Source:
    """One scratch folder."""

    def __init__(self, host: str, path: str) -> None:
        self.host, self.path = host, path
        self.entries: list[Entry] = []
        self.fetched: list[Entry] = []
        self.kept: dict[str, list[Entry]] = {}  # By the reason.
        self.unlisted = ""  # Why there may be more than `entries`.


_File = tuple[_Source, Entry, str]  # With its name here.
_Span = tuple[_File, int, int]


def fetch_results(
    folders: list[tuple[str, str]],
    shipping: Shipping,
    calls: Calls,
    progress: Callable[[str, int, int], None],
    began: int,
) -> tuple[list[Note], str]:
    """Returns what to tell the user, and a sentence if files that were to come have not.

    `began` is when the job was submitted, in nanoseconds.
    """
    try:
        destination = Destination(shipping.home)
    except OSError as error:
        notes = [Note(ship.kept_in(path), [host]) for host, path in folders]
        return notes, f"Cannot fetch the ranks' files to {shipping.home}: {error.strerror}."
    with closing(destination):
        return _Fetcher(folders, shipping, calls, destination, began).run(progress)


def is_chosen(name: str, globs: list[str]) -> bool:
    """A glob without a / is for a name at any depth. A folder stands for all that is in it."""
    parts = name.split("/")
    for glob in globs:
        wanted = glob.split("/")
        if len(wanted) == 1:
            if glob == "." or any(fnmatchcase(part, glob) for part in parts):
                return True
        elif _begins_with(parts, wanted):
            return True
    return not globs


def _begins_with(parts: list[str], wanted: list[str]) -> bool:
    if not wanted:
        return True
    if wanted[0] == "**":
        return any(_begins_with(parts[skipped:], wanted[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], wanted[0]) and _begins_with(parts[1:], wanted[1:])


class _Fetcher:
    def __init__(
        self,
        folders: list[tuple[str, str]],
        shipping: Shipping,
        calls: Calls,
        destination: Destination,
        began: int,
    ) -> None:
        self._began = began
        self._sources = [_Source(*each) for each in sorted(folders)]
        self._shipping, self._calls, self._destination = shipping, calls, destination
        self._renamed: dict[tuple[_Source, str], str] = {}
        self._failed: set[tuple[_Source, str]] = set()
        self._problem = ""  # The first.

    def run(self, progress: Callable[[str, int, int], None]) -> tuple[list[Note], str]:
        self._list()
        files = self._name(self._choose())
        self._copy([file for file in files if stat.S_ISREG(file[1].mode)], progress)
        for file in files:
            if not stat.S_ISREG(file[1].mode):
                self._make(file)
        self._destination.flush()
        unremoved = self._remove()
        failure = f"Not all of the ranks' files could be fetched: {self._problem}."
        return [*self._notes(), *unremoved], failure * bool(self._problem)

    def _list(self) -> None:
        unfinished, count = self._sources, 0

        def pages(sources: list[_Source]) -> Iterator[tuple[_Source, str, ship.List, int]]:
            for source in sources:
                if count < MAX_FILES:
                    after = source.entries[-1].name if source.entries else ""
                    yield source, source.host, ship.List(source.path, after), _LISTING_COST
                else:
                    source.unlisted = f"pyrun fetches {MAX_FILES:,} files at most"

        while unfinished:
            asking, unfinished = unfinished, []
            for source, answer in self._calls.each(pages(asking)):
                if isinstance(listing := answer.value, ship.Listing):
                    source.entries += listing.entries
                    count += len(listing.entries)
                    unfinished += [source] * listing.more
                else:
                    source.unlisted = answer.problem
                    self._problem = self._problem or answer.problem

    def _choose(self) -> list[_File]:
        shipping, chosen = self._shipping, []
        limit = _limit(shipping)
        allowed, free = limit, self._destination.free_space()
        found = [(source, entry) for source in self._sources for entry in source.entries]
        for source, entry in sorted(found, key=lambda each: max(each[1].size, _SMALL)):
            file = source, entry, entry.name
            if stat.S_IFMT(entry.mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                source.fetched.append(entry)  # A socket or a pipe holds nothing, and only goes.
            elif not is_chosen(entry.name, shipping.globs):
                _keep(file, "--fetch chooses others")
            elif entry.target and not stays_inside(entry.name, _target(source, entry)):
                _keep(file, "a link may not lead out of the folder")
            elif entry.size > allowed:
                _keep(file, f"pyrun fetches {size_text(limit)} at most (--fetch-limit)")
            elif free is not None and entry.size > free:
                self._fail(file, f"there is no room in {shipping.home}")
            else:
                chosen.append(file)
                allowed, free = allowed - entry.size, free and free - entry.size
        return chosen

    def _name(self, files: list[_File]) -> list[_File]:
        """Folders are merged. A file gets its host's name if another, or a folder, has its own.

        That other may be here already: ranks on the caller's host write to its directory.
        """
        uses, folders = Counter[str](), set()
        for entry in (entry for source in self._sources for entry in source.entries):
            name = entry.name
            if stat.S_ISDIR(entry.mode):
                folders.add(name)
            uses[name] += 1
            while (name := name.rpartition("/")[0]) and name not in folders:
                folders.add(name)
        named = []
        for source, entry, name in files:
            taken = (
                uses[name] > 1 or name in folders or self._destination.must_keep(name, self._began)
            )
            if taken and not stat.S_ISDIR(entry.mode):
                name = with_host(name, source.host)
            named.append((source, entry, name))
        return named

    def _copy(self, files: list[_File], progress: Callable[[str, int, int], None]) -> None:
        done, total = 0, sum(entry.size for _, entry, _ in files)
        try:
            for spans, answer in self._calls.each(self._reads(files)):
                contents = cast(ship.Contents | None, answer.value)
                parts = contents.spans if contents else [answer.problem] * len(spans)
                for (file, offset, length), part in zip(spans, parts, strict=True):
                    if isinstance(part, str):
                        self._fail(file, part)
                    elif (file[0], file[1].name) not in self._failed:
                        self._write(file, part.data, last=offset + length == file[1].size)
                    done += length
                progress("fetching", done, total)
        finally:
            progress("fetching", total, total)

    def _reads(self, files: list[_File]) -> Iterator[tuple[list[_Span], str, ship.Read, int]]:
        most = self._calls.pace.piece_size

        def request(
            source: _Source, spans: list[_Span], cost: int
        ) -> tuple[list[_Span], str, ship.Read, int]:
            read = ship.Read(source.path, [(file[1], at, length) for file, at, length in spans])
            return spans, source.host, read, cost

        for source, own in itertools.groupby(files, key=lambda file: file[0]):
            spans, cost = list[_Span](), 0
            for file in own:
                offset, more, entry = 0, True, file[1]
                while more and (source, entry.name) not in self._failed:
                    length = min(entry.size - offset, most())
                    spans.append((file, offset, length))
                    offset, cost = offset + length, cost + length + FILE_COST
                    more = offset < entry.size
                    if cost >= most():
                        yield request(source, spans, cost)
                        spans, cost = [], 0
            if spans:
                yield request(source, spans, cost)

    def _write(self, file: _File, data: bytes, last: bool) -> None:
        _, entry, name = file
        try:
            self._destination.write(name, data)
            if last:
                self._destination.finish(name, entry)
                self._arrived(file)
        except OSError as error:
            self._cannot_write(file, error)

    def _make(self, file: _File) -> None:
        source, entry, name = file
        try:
            if stat.S_ISDIR(entry.mode):
                self._destination.add_folder(name)
            else:
                target = _target(source, entry)
                reached = os.path.normpath(os.path.join(os.path.dirname(name), target))
                if renamed := self._renamed.get((source, reached)):
                    target = os.path.join(os.path.dirname(target), os.path.basename(renamed))
                self._destination.add_link(name, raw(target))
            self._arrived(file)
        except OSError as error:
            self._cannot_write(file, error)

    def _arrived(self, file: _File) -> None:
        source, entry, name = file
        source.fetched.append(entry)
        if name != entry.name:
            self._renamed[source, entry.name] = name

    def _cannot_write(self, file: _File, error: OSError) -> None:
        self._fail(file, f"writing to {self._shipping.home} failed ({error.strerror})")

    def _fail(self, file: _File, why: str) -> None:
        if (key := (file[0], file[1].name)) not in self._failed:
            self._failed.add(key)
            self._problem = self._problem or why
            self._destination.abandon()
            _keep(file, why)

    def _remove(self) -> list[Note]:
        """A host gets one call at a time, so that the last finds the folders empty."""
        left: dict[_Source, None] = {}
        for start in range(0, max(len(each.fetched) for each in self._sources), _REMOVED_AT_ONCE):
            requests = (
                (source, source.host, ship.Remove(source.path, entries), len(entries) * FILE_COST)
                for source in self._sources
                if (entries := source.fetched[start : start + _REMOVED_AT_ONCE])
            )
            left |= {source: None for source, done in self._calls.each(requests) if done.problem}
        return [
            Note(f"Copies of the fetched files may be left in {source.path}", [source.host])
            for source in left
            if not source.kept
        ]

    def _notes(self) -> Iterator[Note]:
        def hosts(sources: Iterable[_Source]) -> list[str]:
            return list(dict.fromkeys(source.host for source in sources))

        senders = [source for source in self._sources if any(map(_is_file, source.fetched))]
        if fetched := [entry for source in senders for entry in source.fetched if _is_file(entry)]:
            yield Note(f"Fetched {_amount(fetched)} to {self._shipping.home}", hosts(senders))
        if self._renamed:
            names = _some(sorted(self._renamed.values()))
            text = f"Files whose name was taken have their host's added: {names}."
            yield Note(text, hosts(source for source, _ in self._renamed))
        if moved := self._destination.moved:
            names = _some([f"{old} to {new}" for old, new in moved])
            yield Note(
                f"Moved aside what was in the way: {names}.", hosts(senders or self._sources)
            )
        for source in self._sources:
            for why, entries in source.kept.items():
                names = _some([entry.name for entry in sorted(entries, key=lambda e: -e.size)])
                text = f"Did not fetch {_amount(entries)}, since {why}: {names}."
                stay = "It is" if len(entries) == 1 else "They are"
                yield Note(f"{text} {stay} kept in {source.path}", [source.host])
            if source.unlisted:
                which = "further" if source.entries else "the ranks'"
                text = f"Did not fetch {which} files, since {source.unlisted}."
                yield Note(f"{text} They are kept in {source.path}", [source.host])


def _limit(shipping: Shipping) -> float:
    if shipping.limit is not None:
        return shipping.limit
    # After a batch job its hosts' disks are often cleared, and closed to the user.
    return math.inf if is_scheduled(os.environ) else DEFAULT_LIMIT


def _keep(file: _File, why: str) -> None:
    file[0].kept.setdefault(why, []).append(file[1])


def _target(source: _Source, link: Entry) -> str:
    """One that names the scratch folder by its whole path is to work here too."""
    if link.target.startswith(source.path + "/"):
        return os.path.relpath(link.target, os.path.join(source.path, os.path.dirname(link.name)))
    return link.target


def _is_file(entry: Entry) -> bool:
    return stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode)


def _amount(entries: list[Entry]) -> str:
    return f"{counted(len(entries), 'file')} ({size_text(sum(entry.size for entry in entries))})"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + f" and {more:,} more" * (more > 0)
