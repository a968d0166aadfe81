"""--output-dir: DIR/rank.N.stdout and .stderr, with a spawned job's in DIR/job.J/.

No run writes to another's files. Those of an earlier run move to a new DIR/run.K/, and a run that
finds DIR in use writes to one itself. Files that the job removes are put back from our descriptors.
"""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from pyrun.launcher.display.messages import STREAM_NAMES, WriteError, say, write_all
from pyrun.orted.system.claim import Claim, every_second
from pyrun.protocol.client import Printed
from pyrun.protocol.errors import LimitError

_OPEN_FILES = 256
_EARLY_RANKS = 128  # The others get their files once the job has shown that it can start.
_RANK_FILE = re.compile(r"rank\.[0-9]+\.std(out|err)")
_JOB_FOLDER = re.compile(r"job\.[0-9]+")
_RUN_FOLDER = re.compile(r"run\.([0-9]{1,18})")
_APPEND = os.O_RDWR | os.O_APPEND


class _Log:
    """What we know of one file."""

    def __init__(self) -> None:
        self.inode: int | None = None
        self.size = 0
        self.ends_line = True
        self.mark = b""  # That of the last attempt that it has output of.


class Files:
    def __init__(self, folder: str) -> None:
        self._given = folder
        self._logs: dict[str, _Log] = {}  # By name, such as job.2/rank.0.stdout.
        self._open: dict[str, int] = {}
        self._most_open = min(_OPEN_FILES, os.sysconf("SC_OPEN_MAX") // 2)
        self._lock = threading.Lock()
        self._mark = b""
        self._ranks: Sequence[int] = ()  # Of the job, from its launch on.
        self._confirmed = False  # Its ranks are known to run.
        self._earlier = ""  # The folder that an earlier run's files went to.
        self._astray = False  # Some output is in a file without a name.
        self._changed = 0  # When the folder last did.
        self._mended = False
        self._lost: set[str] = set()
        try:
            # By its full name, for the job may remake our own directory too.
            self._top = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
            os.makedirs(folder, exist_ok=True)
            # Before the launch, or a pyrun among the ranks could be first.
            self._claim = Claim(f"{self._top}/.pyrun-claim")
            self._folder = self._top if self._claim.take() else ""
        except OSError as error:
            raise self._error(folder, error) from None
        try:
            every_second(self._tend)
        except LimitError:
            self._claim.release()
            raise

    def begin(self, family_number: int, ranks: Sequence[int], restart: str = "") -> None:
        """A job is launched. `restart` says which one this is, if any."""
        with self._lock:
            try:
                if not ranks:  # A copy that is a spare.
                    return
                if family_number == 1 and not self._ranks:
                    self._ranks = ranks
                    self._move_in()
                    self._add(_names(1, ranks[:_EARLY_RANKS]))
                    return
                self._confirm()
                self._add(_names(family_number, ranks))
                if restart:
                    self._mark = f"--- pyrun: {restart} ---\n".encode()
                    for name in _names(1, ranks):
                        if self._logs[name].size:
                            self._append(name, b"")
            except OSError as error:
                raise self._error(error.filename or self._folder, error) from None

    def write(self, printed: Printed, family_number: int) -> None:
        name = _name(family_number, printed.rank, printed.stream)
        with self._lock:
            try:
                self._confirm()
                self._append(name, printed.data)
            except OSError as error:
                raise self._error(f"{self._folder}/{name}", error) from None

    def finish(self, started: bool) -> None:
        """Put every file in its place, or the folder back as it was if the job never started."""
        with self._lock:
            try:
                if self._ranks and (started or self._confirmed):
                    self._confirm()
                    self._mend()
                elif self._ranks:
                    self._move_out()
                while self._open:
                    os.close(self._open.popitem()[1])  # NFS tells of a full disk only now.
            except OSError as error:
                raise self._error(error.filename or self._folder, error) from None
            finally:
                self._ranks = ()
                self._claim.release()

    def tell_of_repairs(self, make_room: Callable[[], None]) -> None:
        if self._mended:
            make_room()
            where = self._shown(self._folder)
            say(f"Files of --output-dir were removed during the job, so {where}/ has them anew.")
        if self._lost:
            more = f" and {len(self._lost) - 1} more" * (len(self._lost) > 1)
            say(
                f"The output from before that is missing in {min(self._lost)}{more}.\n"
                "Give --output-dir a folder that the job leaves alone."
            )

    # The start, and taking it back.

    def _move_in(self) -> None:
        os.makedirs(self._top, exist_ok=True)
        if self._claim.take():
            self._folder = self._top
            self._earlier = self._set_aside(list(_files_in(self._top)))
        else:
            self._folder = _new_run_folder(self._top)
            own = self._shown(self._folder)
            say(f"Another run is using {self._given}, so this run's output goes to {own}.")

    def _confirm(self) -> None:
        if not self._confirmed:
            self._confirmed = True
            self._add(_names(1, self._ranks))
            if os.path.isdir(self._earlier):  # The job may have removed it already.
                say(f"An earlier run's output is now in {self._shown(self._earlier)}.")

    def _move_out(self) -> None:
        for name in filter(self._is_in_place, self._logs):
            if not os.path.islink(path := f"{self._folder}/{name}") and os.path.isfile(path):
                os.unlink(path)
        if self._earlier and self._claim.is_held():
            _move(list(_files_in(self._earlier)), self._earlier, self._top)
            _remove_if_empty(self._earlier)
        elif self._folder != self._top:
            _remove_if_empty(self._folder)

    def _set_aside(self, names: list[str]) -> str:
        if not names:
            return ""
        _move(names, self._folder, aside := _new_run_folder(self._top))
        return aside

    # Writing.

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._logs:
                self._logs[name] = _Log()
                try:
                    if self._has_folder():
                        os.close(self._create(name))
                except FileNotFoundError:
                    pass  # The job is removing the folder.

    def _create(self, name: str) -> int:
        if "/" in name:
            os.makedirs(f"{self._folder}/{os.path.dirname(name)}", exist_ok=True)
        descriptor = os.open(f"{self._folder}/{name}", _APPEND | os.O_CREAT, 0o666)
        self._logs[name].inode = os.fstat(descriptor).st_ino
        return descriptor

    def _append(self, name: str, data: bytes) -> None:
        log = self._logs[name]
        if log.mark != self._mark:
            log.mark, data = self._mark, b"\n" * (not log.ends_line) + self._mark + data
        if name not in self._open:
            if len(self._open) >= self._most_open:
                self._close_oldest()
            self._open[name] = self._reopen(name)
        write_all(self._open[name], data)
        log.size += len(data)
        log.ends_line = data.endswith(b"\n")

    def _reopen(self, name: str) -> int:
        try:
            if self._is_in_place(name):
                return os.open(f"{self._folder}/{name}", _APPEND)
        except FileNotFoundError:
            pass
        # Were we to make the folder again now, the job's own rmdir or mkdir would fail.
        import tempfile

        self._note_loss(name)
        self._astray, self._logs[name].inode = True, None
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def _close_oldest(self) -> None:
        name = next(iter(self._open))
        if not self._is_in_place(name):
            self._mend()
        os.close(self._open.pop(name))

    # Putting back what was removed.

    def _has_folder(self) -> bool:
        return self._claim.is_held() if self._folder == self._top else os.path.isdir(self._folder)

    def _is_in_place(self, name: str) -> bool:
        log, path = self._logs[name], f"{self._folder}/{name}"
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        # The number of an inode that nobody holds open soon goes to another run's file.
        sure = name in self._open or found.st_size == log.size or self._has_folder()
        return found.st_ino == log.inode and sure

    def _tend(self) -> None:
        """So that a kill loses little. It waits until the job has left the folder at rest."""
        with self._lock:
            if not self._ranks or not self._logs:
                return
            before, self._changed = self._changed, os.stat(self._top).st_mtime_ns
            sample = next(iter(self._logs)), *list(self._open)[-1:]
            if before == self._changed and (
                self._astray or not self._has_folder() or not all(map(self._is_in_place, sample))
            ):
                self._mend()

    def _mend(self) -> None:
        gone = [name for name in self._logs if not self._is_in_place(name)]
        if not self._has_folder():
            os.makedirs(self._top, exist_ok=True)
            if not self._claim.take():
                self._folder, gone = _new_run_folder(self._top), list(self._logs)
            elif self._folder != self._top:
                self._folder, gone = self._top, list(self._logs)
        if gone:
            self._mended = True
            ours = self._logs.keys() - gone
            self._set_aside([name for name in _files_in(self._folder) if name not in ours])
        for name in gone:
            self._put_back(name)
        self._astray = False

    def _put_back(self, name: str) -> None:
        descriptor = self._create(name)
        try:
            if name not in self._open:
                self._note_loss(name)
                return
            done = 0
            while data := os.pread(self._open[name], 1 << 20, done):
                write_all(descriptor, data)
                done += len(data)
            descriptor, self._open[name] = self._open[name], descriptor
        except OSError:
            self._logs[name].inode = None  # Half a copy is not the file.
            raise
        finally:
            os.close(descriptor)

    def _note_loss(self, name: str) -> None:
        if self._logs[name].size:
            self._logs[name].size = 0
            self._lost.add(name)

    def _shown(self, path: str) -> str:
        if not path.startswith(self._top):
            return path
        return os.path.normpath(f"{self._given}/{path.removeprefix(self._top)}")

    def _error(self, path: str, error: OSError) -> WriteError:
        shown = path if path == self._given else self._shown(path)
        return WriteError(
            f"Cannot write to {shown}: {error.strerror}.", "Choose another --output-dir."
        )


def _name(family_number: int, rank: int, stream: int) -> str:
    return f"job.{family_number}/" * (family_number > 1) + f"rank.{rank}.{STREAM_NAMES[stream]}"


def _names(family_number: int, ranks: Sequence[int]) -> Iterator[str]:
    return (_name(family_number, rank, stream) for rank in ranks for stream in STREAM_NAMES)


def _files_in(folder: str, jobs: bool = True) -> Iterator[str]:
    """The names of those that a pyrun has written. It makes no links."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if _RANK_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                yield entry.name
            elif jobs and _JOB_FOLDER.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{name}" for name in _files_in(entry.path, jobs=False))


def _new_run_folder(top: str) -> str:
    taken = (int(found[1]) for name in os.listdir(top) if (found := _RUN_FOLDER.fullmatch(name)))
    number = max(taken, default=0)
    while True:
        number += 1
        try:
            os.mkdir(path := f"{top}/run.{number}")
            return path
        except FileExistsError:
            pass


def _move(names: list[str], source: str, target: str) -> None:
    jobs = set(map(os.path.dirname, names)) - {""}
    for job in jobs:
        os.makedirs(f"{target}/{job}", exist_ok=True)
    for name in names:
        os.rename(f"{source}/{name}", f"{target}/{name}")
    for job in jobs:
        _remove_if_empty(f"{source}/{job}")


def _remove_if_empty(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
