"""Files that came with a job (--ship), for nodes that do not share the caller's file system.

All of this touches the disk, and so belongs in a thread.
"""

import errno
import hashlib
import itertools
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from pyrun.orted.inside import scratch
from pyrun.orted.system.containers import with_bind
from pyrun.orted.system.job_folder import outlasting
from pyrun.orted.system.python_command import is_python_name
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.folder import Folder, free_space, write_all
from pyrun.protocol.job import App, ShippedFile, Shipping, raw
from pyrun.protocol.ship import FOLDER_PREFIX, size_text
from pyrun.protocol.tree import Launch

Unpacked = tuple[str, dict[bytes, int]]  # The folder, and each file's stamp.
MAKE_ROOM = "Make room there, or set TMPDIR on that host."

# A file has this name until it is whole, or an attempt after a crash could take it for a result.
_PARTIAL = b".pyrun-partial"
_SEARCH_PATHS = "PYTHONPATH", "LD_LIBRARY_PATH"
_COARSEST_CLOCK = 2 * 10**9  # Nanoseconds. Files are dated back so far, for any write to show.


class Unpacker:
    """Writes files to the job's folder, which the shepherd clears when the attempt ends."""

    def __init__(self, launch: Launch | None = None, node: str = "") -> None:
        """With no launch, as for --check, the folder is a new one."""
        self._launch, self._node = launch, node
        self._path = ""
        self._shipped: dict[bytes, int] = {}
        self._partial: int | None = None
        self._passing = False  # Over the further parts of a file.
        self._discarded = False
        self._lock = threading.Lock()  # A write goes on after its caller has been cancelled.

    @property
    def unpacked(self) -> Unpacked:
        return self._path, self._shipped

    def begin(self, size: int = 0) -> None:
        """Make the folder, if there is room for so many bytes."""
        with self._lock, _explained():
            if self._discarded:
                return
            free = free_space(scratch_root())
            # An earlier attempt may have left some of them here.
            if free is not None and free < size and not (self._launch and self._launch.attempt):
                raise PyrunError(
                    f"The shipped files need {size_text(size)}, but {scratch_root()} "
                    f"has only {size_text(free)} free.",
                    MAKE_ROOM,
                )
            if self._launch:
                self._path = _folder_for(self._launch, self._node)
            else:
                self._path = tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=scratch_root())

    def write(self, files: Iterable[ShippedFile]) -> None:
        with self._lock, _explained():
            if not self._discarded:
                with closing(Folder(self._path)) as folder:
                    for file in files:
                        self._write(folder, file)

    def discard(self) -> None:
        with self._lock:
            self._discarded = True
            if self._partial is not None:
                with suppress(OSError):
                    os.close(self._partial)
            if self._path:
                with suppress(OSError):
                    os.unlink(os.path.join(raw(self._path), _PARTIAL))
                scratch.clear(*self.unpacked)

    def _write(self, folder: Folder, file: ShippedFile) -> None:
        if not 0 <= file.mode <= 0xFFFF:
            raise OSError(errno.EINVAL, "A file has an impossible mode")
        if self._partial is None and (self._passing or self._is_result(folder, file)):
            self._passing = file.more
        elif stat.S_ISDIR(file.mode):
            with folder.parent_of(file.name) as (parent, name), suppress(FileExistsError):
                os.mkdir(name, file.mode & 0o777 | 0o700, dir_fd=parent)
            self._shipped[raw(file.name)] = scratch.FOLDER
        elif stat.S_ISLNK(file.mode):
            with folder.parent_of(file.name) as (parent, name):
                os.symlink(file.data, name, dir_fd=parent)
                self._shipped[raw(file.name)] = scratch.stamp(os.lstat(name, dir_fd=parent))
        else:
            self._write_part(folder, file)

    def _write_part(self, folder: Folder, file: ShippedFile) -> None:
        if self._partial is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            self._partial = os.open(_PARTIAL, flags, 0o600, dir_fd=folder.descriptor)
        write_all(self._partial, file.data)
        if file.more:
            return
        latest = time.time_ns() - _COARSEST_CLOCK
        changed = min(file.changed or latest, latest)
        os.chmod(self._partial, file.mode & 0o777)
        os.utime(self._partial, ns=(changed, changed))
        whole, self._partial = self._partial, None
        os.close(whole)
        with folder.parent_of(file.name) as (parent, name):
            os.rename(_PARTIAL, name, src_dir_fd=folder.descriptor, dst_dir_fd=parent)
            self._shipped[raw(file.name)] = scratch.stamp(os.lstat(name, dir_fd=parent))

    def _is_result(self, folder: Folder, file: ShippedFile) -> bool:
        """Whether an earlier attempt has changed it, or put something else in its place."""
        if not (self._launch and self._launch.attempt):
            return False
        try:
            with folder.parent_of(file.name) as (parent, name):
                found = os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            return True
        return not (stat.S_ISDIR(file.mode) and stat.S_ISDIR(found.st_mode))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = scratch_root() if tempfile.tempdir else "a temporary folder"
        raise PyrunError(
            f"Cannot write the shipped files to {where}: {error.strerror}.", MAKE_ROOM
        ) from None


def scratch_root() -> str:
    """Results that are not fetched stay in it, so it is not a folder that goes with a batch job."""
    return outlasting(tempfile.gettempdir())


def unpack(files: list[ShippedFile]) -> Unpacked:
    """To a new folder, which the caller removes."""
    unpacker = Unpacker()
    try:
        unpacker.begin()
        unpacker.write(files)
    except PyrunError:
        unpacker.discard()
        raise
    return unpacker.unpacked


def folder_names(launch_name: str, job: int, node: str, shipping: Shipping | None) -> Iterator[str]:
    """A job's folder on a node has the first that is free, or that an earlier attempt has made.

    They come from the universe's secret, so nobody else can tell the next. That admits to PMIx, so
    they must not give it away. Each node has its own names: nodes may share a TMPDIR, and one that
    is clearing up must not meet the files of one that starts late.
    """
    secret = launch_name.rpartition("-")[0]  # The rest differs between attempts.
    owner = secret, job, node, shipping and shipping.nonce
    for turn in itertools.count():
        digest = hashlib.blake2s(ascii((owner, turn)).encode(), digest_size=8).hexdigest()
        yield FOLDER_PREFIX + digest


def _folder_for(launch: Launch, node: str) -> str:
    names = folder_names(launch.name, launch.job, node, launch.spec.shipping)
    while True:
        folder = os.path.join(scratch_root(), next(names))
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            if not (launch.attempt and is_our_folder(folder)):
                continue
            os.chmod(folder, 0o700)
        return folder


def is_our_folder(path: str) -> bool:
    """An empty one is removed between attempts, and anybody who has seen its name may take it."""
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def name_of_copy(path: str, shipping: Shipping | None) -> str | None:
    """Within the job's folder, for a path on the caller's host that is shipped or lies in one."""
    path = os.path.normpath(path)
    sources = shipping.sources.items() if shipping else ()
    for name, source in sorted(sources, key=lambda each: -len(each[1])):
        source = os.path.normpath(source)
        if path == source or path.startswith(source + "/"):
            return os.path.normpath(name + path.removeprefix(source))
    return None


def use_copies(
    app: App,
    files: list[ShippedFile],
    folder: str,
    shipping: Shipping | None,
    callers: dict[str, str],
    callers_host: bool = True,
) -> App:
    """The app, with the copies in place of what its command line and its search paths name.

    It keeps its directory if this host has it, so that results land where the user looks; unless
    that directory was itself shipped. Nor does it on another host under --fetch, which says that a
    directory there is not the caller's, though it may have the same name.
    """

    def copy_of(path: str) -> str | None:
        name = name_of_copy(path, shipping)
        return name and os.path.normpath(os.path.join(folder, name))

    foreign = shipping and shipping.globs and app.cwd == shipping.home and not callers_host
    cwd = copy_of(app.cwd) or (app.cwd if not foreign and os.path.isdir(raw(app.cwd)) else folder)
    if app.make_cwd and copy_of(app.cwd):
        with _explained():
            os.makedirs(raw(cwd), exist_ok=True)
    named = {file.path: os.path.join(folder, file.name) for file in files if file.path}
    for name, source in shipping.sources.items() if shipping else ():
        if os.path.isfile(raw(copy := os.path.join(folder, name))):
            named[os.path.normpath(source)] = copy

    def replaced(before: str | None, word: str) -> str:
        """A word that only happens to be a name in a shipped folder is to stay as it is."""
        path = os.path.normpath(os.path.join(app.cwd, word))
        if path in named:
            return named[path]
        option, equals, value = word.partition("=")
        if value.startswith("/") and "/" not in option:
            return option + equals + replaced(option, value)
        copy = copy_of(path)
        if not copy or not word or copy == os.path.normpath(os.path.join(cwd, word)):
            return word
        if "/" not in word:  # A program on PATH, or a module.
            return copy if before not in (None, "-m") and os.path.lexists(raw(copy)) else word
        there = os.path.isdir(raw(os.path.dirname(copy)))  # The file may be one to be written.
        return copy + "/" * word.endswith("/") if there else word

    argv = list(map(replaced, [None, *app.argv], app.argv))
    if app.python and is_python_name(app.argv[0]) and os.path.exists(raw(app.argv[0])):
        argv[0] = app.argv[0]  # Our own choice, though its environment may lie in a shipped folder.
    if cwd != folder and shipping and shipping.sources:  # Apptainer binds the directory by itself.
        argv = with_bind(argv, folder)

    env = app.env | {"PYRUN_SHIPPED": folder} | ({"PWD": cwd} if cwd != app.cwd else {})
    for name in _SEARCH_PATHS:
        inherited = callers.get(name, "") if app.inherit is None or name in app.inherit else ""
        entries = app.env.get(name, inherited).split(":")
        moved = [(each and copy_of(os.path.join(app.cwd, each))) or each for each in entries]
        if moved != entries:
            env[name] = ":".join(moved)
    return app.replace(argv=argv, cwd=cwd, env=env)
