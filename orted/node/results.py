"""Serves the calls by which a client lists, reads and removes what ranks left in a scratch folder.

Nothing is remembered between calls, and no link is followed.
"""

import errno
import itertools
import os
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from typing import Any

from pyrun.orted.system.ship import is_our_folder
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import ship
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.folder import Folder
from pyrun.protocol.job import ShippedFile, portable, raw
from pyrun.protocol.record import Record

_PAGE = 2000  # Entries.


def _list(folder: Folder, request: ship.List) -> ship.Listing:
    with suppress(OSError):  # Ranks may have made it read-only, and it is to be emptied.
        os.chmod(".", 0o700, dir_fd=folder.descriptor)
    after = request.after.split("/") if request.after else []
    entries = list(itertools.islice(_walk(folder.descriptor, b".", [], after), _PAGE))
    return ship.Listing(entries, len(entries) == _PAGE)


def _walk(parent: int, name: bytes, path: list[str], after: list[str]) -> Iterator[ship.Entry]:
    """In order. A folder is listed itself only if it is empty."""
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        names = sorted(map(portable, os.listdir(descriptor)))
        if path and not names and path > after:
            yield _entry(path, os.fstat(descriptor))
        for each in names:
            inner = [*path, each]
            if inner < after[: len(inner)]:
                continue
            found = os.lstat(raw(each), dir_fd=descriptor)
            if stat.S_ISDIR(found.st_mode):
                with suppress(OSError):  # Or it could be neither read nor emptied.
                    if ~found.st_mode & 0o700:
                        os.chmod(raw(each), found.st_mode | 0o700, dir_fd=descriptor)
                yield from _walk(descriptor, raw(each), inner, after)
            elif inner > after:
                link = stat.S_ISLNK(found.st_mode)
                target = portable(os.readlink(raw(each), dir_fd=descriptor)) if link else ""
                yield _entry(inner, found).replace(target=target)
    finally:
        os.close(descriptor)


def _entry(path: list[str], found: os.stat_result) -> ship.Entry:
    size = found.st_size if stat.S_ISREG(found.st_mode) else 0
    return ship.Entry("/".join(path), found.st_mode, size, found.st_mtime_ns)


def _is_as_listed(entry: ship.Entry, found: os.stat_result) -> bool:
    return _entry([entry.name], found) == entry.replace(target="")


def _read(folder: Folder, request: ship.Read) -> ship.Contents:
    return ship.Contents([_read_span(folder, *span) for span in request.spans])


def _read_span(folder: Folder, entry: ship.Entry, offset: int, length: int) -> ShippedFile | str:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with folder.parent_of(entry.name) as (parent, name):
            descriptor = os.open(name, flags, dir_fd=parent)
        try:
            data = os.pread(descriptor, length, offset)
            if len(data) != length or not _is_as_listed(entry, os.fstat(descriptor)):
                return "something there is still writing"
        finally:
            os.close(descriptor)
    except OSError as error:
        return f"reading failed ({error.strerror})"
    return ShippedFile("", 0, data)


def _remove(folder: Folder, request: ship.Remove) -> None:
    emptied = set()
    for entry in request.entries:
        path = entry.name
        with suppress(OSError), folder.parent_of(path) as (parent, name):
            if stat.S_ISDIR(entry.mode):
                emptied.add(path)
            elif _is_as_listed(entry, os.lstat(name, dir_fd=parent)):
                os.unlink(name, dir_fd=parent)
            while path := os.path.dirname(path):
                emptied.add(path)
    for path in sorted(emptied, reverse=True):
        with suppress(OSError), folder.parent_of(path) as (parent, name):
            os.rmdir(name, dir_fd=parent)
    with suppress(OSError):
        os.rmdir(raw(request.folder))


def _in_folder(
    work: Callable[[Folder, Any], Record | None], request: ship.FolderRequest
) -> Record | None:
    try:
        # A later attempt may have emptied it. Then anybody who has seen its name may take that.
        if isinstance(request, ship.List) and not is_our_folder(request.folder):
            return ship.Listing([], False)
        with closing(Folder(request.folder)) as folder:
            if os.fstat(folder.descriptor).st_uid != os.geteuid():
                raise OSError(errno.EPERM, "The folder is another user's")
            return work(folder, request)
    except RecursionError:
        raise PyrunError("its folders lie too deep within each other") from None
    except OSError as error:
        raise PyrunError(f"reading failed ({error.strerror})") from None


def install(exchange: Exchange) -> None:
    def serve(kind: type[ship.FolderRequest], work: Callable[[Folder, Any], Record | None]) -> None:
        def handler(request: ship.FolderRequest, _call: Incoming) -> Awaitable[Record | None]:
            return in_thread(_in_folder, work, request)

        exchange.handle(kind, handler)

    serve(ship.List, _list)
    serve(ship.Read, _read)
    serve(ship.Remove, _remove)
