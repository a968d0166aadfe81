"""Writing a journal, and the output that goes with it, from a thread: the mount may hang."""

import asyncio
import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import IO, TypeVar

from pyrun.client.children import start_thread
from pyrun.orted.system.claim import Claim
from pyrun.protocol import journal
from pyrun.protocol.errors import AlreadyExistsError, PyrunError
from pyrun.protocol.folder import write_all

T = TypeVar("T")

_SYNC = 0.5  # Seconds that a line may wait for the disk.
_FOR_LEASE = 3.0  # Seconds. The head of a pyrun that was just killed is still ending its jobs.


class Journal:
    """Its methods block. Those that touch the file raise OSError."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._claim: Claim | None = None
        self._file = -1
        self._torn = self._unsynced = False

    def lease(self, patient: bool) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        claim, deadline = Claim(f"{self.path}.lease"), time.monotonic() + _FOR_LEASE * patient
        self._claim = claim
        while not claim.take():
            if time.monotonic() > deadline:
                raise AlreadyExistsError(
                    f"The journal {self.path} is in use by another run.",
                    "Wait for that one to end, or name another with --journal.",
                )
            time.sleep(0.1)

    def read(
        self, kind: journal.Kind, rest: Callable[[IO[bytes]], T]
    ) -> tuple[journal.Entry, T] | None:
        """The header, and what `rest` makes of the other lines; None if there is no journal yet."""
        try:
            with open(self.path, "rb") as file:
                first = journal.read_header(file, self.path, kind)
                return (first, rest(file)) if first else None
        except FileNotFoundError:
            return None

    def move_aside(self) -> str:
        """With its output. Returns its new name."""
        stem, extension = os.path.splitext(self.path)
        names = (f"{stem}.{number}{extension}" for number in count(1))
        aside = next(n for n in names if not any(map(os.path.lexists, (n, journal.folder_of(n)))))
        with suppress(FileNotFoundError):
            os.rename(journal.folder_of(self.path), journal.folder_of(aside))
        os.rename(self.path, aside)
        return aside

    def open(self, header: journal.Entry | None) -> None:
        """With a header, it starts anew."""
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | (os.O_TRUNC if header else 0)
        self._file = os.open(self.path, flags, 0o600)
        if header:
            self.append(header)
            self.sync()
            folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
            with suppress(OSError):  # Not every file system can.
                os.fsync(folder)
            os.close(folder)
        else:
            self._torn = os.pread(self._file, 1, os.fstat(self._file).st_size - 1) != b"\n"

    def append(self, entry: journal.Entry) -> bytes:
        line = journal.as_line(entry)
        data, self._torn, self._unsynced = b"\n" * self._torn + line, True, True
        write_all(self._file, data)
        self._torn = False
        return line

    def sync(self) -> None:
        if self._unsynced:
            os.fdatasync(self._file)
            self._unsynced = False
            if self._claim and not self._claim.is_held():
                raise AlreadyExistsError(
                    f"The lease on {self.path} is gone: it was deleted, or another run took it "
                    "while this one was suspended.",
                    "Go on with --resume, once no other run uses it.",
                )

    def close(self) -> None:
        try:
            if self._file >= 0:
                self.sync()
        finally:
            if self._claim:
                self._claim.release()
            if self._file >= 0:
                os.close(self._file)
                self._file = -1


def cannot_write(error: Exception, path: str) -> PyrunError:
    if isinstance(error, PyrunError):
        return error
    if not isinstance(error, OSError):
        return PyrunError(
            f"A bug in pyrun failed a write to {path}: {error!r}.", "Please report it."
        )
    return PyrunError(f"Cannot write {error.filename or path}: {error.strerror}.")


class Writer:
    """Does chores in their order, and tells the loop of each. It syncs the journal in between."""

    def __init__(self, sync: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self._sync, self._on_error = sync, on_error
        self._loop = asyncio.get_running_loop()
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        start_thread(self._work, "journal")

    def do(self, chore: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        def run() -> None:
            outcome: T | Exception
            try:
                outcome = chore()
            except Exception as error:
                outcome = error
            self._loop.call_soon_threadsafe(then, outcome)

        self._chores.put(run)

    async def result(self, chore: Callable[[], T]) -> T:
        done: asyncio.Future[T | Exception] = self._loop.create_future()
        self.do(chore, lambda outcome: None if done.done() else done.set_result(outcome))
        if isinstance(outcome := await done, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._chores.put(None)

    def _work(self) -> None:
        due = time.monotonic() + _SYNC
        while True:
            with suppress(queue.Empty):
                if not (chore := self._chores.get(timeout=max(due - time.monotonic(), 0))):
                    return
                chore()
            if time.monotonic() >= due:
                try:
                    self._sync()
                except Exception as error:
                    self._loop.call_soon_threadsafe(self._on_error, error)
                due = time.monotonic() + _SYNC
