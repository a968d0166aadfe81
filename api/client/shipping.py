"""The caller's files to ship: what goes into the request, and reading the rest as a stream."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator

from pyrun.mappers.textfile import read_file
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.folder import stays_inside
from pyrun.protocol.job import JobSpec, ShippedFile, Shipping, portable, raw
from pyrun.protocol.ship import FOLDER_PREFIX, size_text

# So much is read at once, and so is what it was when the job was submitted. A job that outlives its
# client can have no more.
MAX_HELD = 32 << 20
MAX_HELD_FILES = 10_000
MAX_FILES = 100_000  # A node remembers each, to tell it from a result.

_Found = tuple[ShippedFile, bytes, int]  # All but a file's data; its path; its size.
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(?:i?B)?|B)?", re.IGNORECASE)


def build_shipping(
    paths: Iterable[str], globs: Iterable[str], limit: int | str | None, here: str
) -> tuple[list[ShippedFile], Shipping]:
    """`here` is the caller's directory."""
    sources = _name_sources(paths, here)
    held: list[ShippedFile] = []
    streamed, size, count, room = [], 0, 0, MAX_HELD
    for name, path in sources.items():
        own_size = own_count = 0
        for _, _, file_size in _walk(name, path):
            own_size, own_count = own_size + file_size, own_count + 1
            if count + own_count > MAX_FILES:
                raise LimitError(
                    f"There are more than {MAX_FILES:,} files to ship.",
                    "Ship fewer, or pack them into an archive.",
                )
        if own_size <= room and len(held) + own_count <= MAX_HELD_FILES:
            files = [_whole(*found) for found in _walk(name, path)]
            own_size = sum(len(file.data) for file in files)
            held, room = held + files, max(room - own_size, 0)
        else:
            streamed.append(name)
        size, count = size + own_size, count + own_count
    most = None if limit is None else _read_size(limit)
    return held, Shipping(sources, streamed, size, count, list(map(_read_glob, globs)), most)


def refuse_unattended(spec: JobSpec, what: str) -> None:
    """For a job that the head looks after, with no client to read or write files for it."""
    refuse_fetching(spec, what)
    if (shipping := spec.shipping) and shipping.streamed:
        raise LimitError(
            f"{what} can ship {MAX_HELD >> 20} MiB in {MAX_HELD_FILES:,} files at most, and this "
            f"has {size_text(shipping.size)} in {shipping.count:,}.",
            "Copy large files to the hosts once beforehand, or run each job by itself.",
        )


def refuse_fetching(spec: JobSpec, what: str) -> None:
    if spec.shipping and (spec.shipping.globs or spec.shipping.limit is not None):
        raise UsageError(
            f"{what} cannot fetch files: they stay on their hosts, and pyrun says where.",
            "Leave out --fetch and --fetch-limit.",
        )


def _read_glob(glob: str) -> str:
    if not glob or glob.startswith("/") or ".." in glob.split("/") or "\0" in glob:
        raise UsageError(
            f"Cannot fetch {glob!r}: only what lies in the job's scratch folder comes back.",
            "Give a pattern for names in that folder, such as '*.h5' or results.",
        )
    return portable(os.path.normpath(glob))


def _read_size(given: int | str) -> int:
    found = _SIZE.fullmatch(str(given))
    size = found and float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper())
    if size is None or size >= 1 << 63:
        raise UsageError(
            f"The limit for fetching cannot be {given!r:.80}.", "Give a size such as 500M or 20G."
        )
    return int(size)


def _name_sources(paths: Iterable[str], here: str) -> dict[str, str]:
    """Each lands under its last name. The caller's own directory is ".", the folder itself."""
    sources: dict[str, str] = {}
    for given in paths:
        if not given or "\0" in given:
            raise UsageError(f"Cannot ship {given!r}.", "Give the name of a file or a folder.")
        path = os.path.join(here, given)
        plain = os.path.normpath(path)
        name = "." if plain == os.path.normpath(here) else portable(os.path.basename(plain))
        if plain in ("/", "//"):
            raise UsageError("Cannot ship the whole file system.", "Name what the ranks need.")
        if os.path.normpath(sources.setdefault(name, portable(path))) != portable(plain):
            raise _same_name(name)
    for name in [name for name in sources if name != "."] if "." in sources else ():
        own = os.path.join(sources["."], name)
        if os.path.normpath(own) == os.path.normpath(sources[name]) and os.path.lexists(raw(own)):
            del sources[name]
        elif os.path.lexists(raw(own)):
            raise _same_name(name)
    return sources


def _same_name(name: str) -> UsageError:
    return UsageError(
        f"Two files to ship are called {name}, and they would land in one folder.",
        "Rename one of them.",
    )


def _unreadable(path: str | bytes, cause: str | None) -> UsageError:
    return UsageError(
        f"The file to ship {os.fsdecode(path)!r} cannot be read: {cause}.", "Check its name."
    )


def _walk(name: str, source: str) -> Iterator[_Found]:
    """A folder comes before its contents.

    A link stays one if what it points to is shipped with it, or is missing. Any other is followed,
    since the hosts would lack its target.
    """

    def visit(name: str, path: bytes, inner: str, above: list[tuple[int, int]]) -> Iterator[_Found]:
        """`inner` is its name within the last folder that was named or reached by a link."""
        found = os.lstat(path) if above else os.stat(path)
        if stat.S_ISLNK(found.st_mode):
            target = os.readlink(path)
            if stays_inside(inner, portable(target)) or not os.path.exists(path):
                yield ShippedFile(name, found.st_mode, target), path, 0
                return
            found, inner = os.stat(path), ""
        if stat.S_ISDIR(found.st_mode):
            if (identity := (found.st_dev, found.st_ino)) in above:
                raise _unreadable(path, "a link leads to a folder that holds it")
            if name != ".":
                yield ShippedFile(name, found.st_mode, b""), path, 0
            for each in sorted(os.listdir(path)):
                # Not the copies themselves, in case TMPDIR lies in here.
                if not (part := portable(each)).startswith(FOLDER_PREFIX):
                    names = os.path.normpath(f"{name}/{part}"), os.path.join(path, each)
                    yield from visit(*names, os.path.join(inner, part), [*above, identity])
        elif stat.S_ISREG(found.st_mode) or not above:  # A pipe, only if it is named.
            if not os.access(path, os.R_OK):
                raise _unreadable(path, "Permission denied")
            where = "" if above else os.path.normpath(source)
            file = ShippedFile(name, found.st_mode & 0o777, b"", where, found.st_mtime_ns)
            yield file, path, found.st_size

    try:
        yield from visit(name, raw(source), "", [])
    except OSError as error:
        raise _unreadable(error.filename or source, error.strerror) from None
    except RecursionError:
        raise _unreadable(source, "its folders lie too deep within each other") from None


def _whole(file: ShippedFile, path: bytes, _size: int) -> ShippedFile:
    if stat.S_IFMT(file.mode):
        return file
    return file.replace(data=read_file(os.fsdecode(path), "file to ship", MAX_HELD))


def read_parts(
    held: list[ShippedFile], sources: dict[str, str], most: Callable[[], int]
) -> Iterator[ShippedFile]:
    """The files that are in memory and then those on the disk, in parts of `most()` bytes."""
    for file in held:
        start, more = 0, True
        while more:
            end = start + most()
            more = end < len(file.data)
            yield file.replace(data=file.data[start:end], more=more)
            start = end
    for name, source in sources.items():
        for file, path, size in _walk(name, source):
            if stat.S_IFMT(file.mode):
                yield file
            else:
                yield from _parts_of(file, path, size, most)


def _parts_of(
    file: ShippedFile, path: bytes, left: int, most: Callable[[], int]
) -> Iterator[ShippedFile]:
    try:
        with open(path, "rb", buffering=0) as stream:
            more = True
            while more:
                data = stream.read(min(left, most()))
                left -= len(data)
                more = bool(left and data)
                if not more and (left or os.fstat(stream.fileno()).st_mtime_ns != file.changed):
                    raise UsageError(f"{os.fsdecode(path)} changed while it was being shipped.")
                yield ShippedFile(file.name, file.mode, data, "", file.changed, more)
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
