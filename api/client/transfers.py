"""A client's side of a job's files: streams them to the nodes, and fetches the results.

Each transfer has a thread of its own, so that whoever reads the head's messages never waits for a
disk. It hands all of them to `feed`.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from pyrun.client.children import start_thread
from pyrun.client.pace import FILE_COST, Pace
from pyrun.client.shipping import read_parts
from pyrun.protocol import client, ship
from pyrun.protocol.errors import DisconnectedError, PyrunError
from pyrun.protocol.job import JobSpec, ShippedFile, Shipping, portable
from pyrun.protocol.notices import Note
from pyrun.protocol.record import Record

# What is being done, the bytes so far, and all bytes. It is over once the two are equal.
Progress = Callable[[str, int, int], None]

_WITH_THE_LAUNCH = 1 << 18  # Bytes. More would hold up the messages that follow it.
_TO_TIDY = 1.0  # Seconds, for removing a file that was fetched in part.


class Transfers:
    def __init__(self, spec: JobSpec, home: str, progress: Progress = lambda *_: None) -> None:
        """Results come to the directory `home`; with "", they stay. Submit `self.spec`."""
        shipping = spec.shipping or Shipping()
        self._on_disk = {name: shipping.sources[name] for name in shipping.streamed}
        self._held: list[ShippedFile] = []
        cost = sum(len(file.data) + FILE_COST for file in spec.ship)
        if cost > _WITH_THE_LAUNCH:
            self._held, spec = spec.ship, spec.replace(ship=[])
            shipping = shipping.replace(streamed=list(shipping.sources))
        self._shipping = shipping = shipping.replace(home=portable(home), nonce=os.urandom(8).hex())
        self.spec = spec.replace(shipping=shipping)
        self._progress, self._began = progress, time.time_ns()
        self._children: set[int] = set()  # Spawned jobs: a bar would cut into the ranks' output.
        self._streams: dict[tuple[int, int], SimpleQueue[int | None]] = {}  # By job and attempt.
        self._hosts: set[str] = set()
        self._folders: list[tuple[str, str]] = []
        self._fetching: threading.Thread | None = None
        self._answers: SimpleQueue[ship.Answer | None] = SimpleQueue()

    def feed(self, message: Record | None, send: Callable[[Record], None]) -> None:
        """`send` reaches the head from any thread, and does not raise if that is gone."""
        match message:
            case ship.Stored(ticket, job, attempt, 0):
                stored = self._streams[job, attempt] = SimpleQueue()
                piece = partial(ship.Piece, ticket, job, attempt)
                progress = self._progress if job not in self._children else lambda *_: None
                try:
                    start_thread(lambda: self._stream(stored, piece, send, progress), "pyrun-ship")
                except PyrunError as error:
                    send(piece([], True, error.message))
            case ship.Stored(_, job, attempt, pieces) if (job, attempt) in self._streams:
                self._streams[job, attempt].put(pieces)
            case ship.Fetch(_, folders):
                self._folders = folders
                self._end_streams()
                try:
                    self._fetching = start_thread(
                        partial(self._fetch, message, send), "pyrun-fetch"
                    )
                except PyrunError as error:
                    send(_unfetched(message, error.message))
            case ship.Answer():
                self._answers.put(message)
            case client.Launched(_, job, parent, job_map):
                self._hosts.update(job_map.hosts)
                self._children.update([] if parent is None else [job])
            case client.Restarting():
                self._end_streams()

    def close(self) -> None:
        """The job is over, or the head is gone."""
        self._end_streams()
        self._held = []
        self._answers.put(None)
        fetching, self._fetching = self._fetching, None
        if fetching:
            fetching.join(_TO_TIDY)

    def whereabouts(self) -> list[Note]:
        """Of the results, for when the head is gone and cannot tell."""
        if self._folders:
            return [Note(ship.unfetched_in(folder), [host]) for host, folder in self._folders]
        if self._hosts and self._shipping.home and (self._shipping.sources or self._shipping.globs):
            return [Note(ship.perhaps_in(f"{ship.FOLDER_PREFIX}*"), list(self._hosts))]
        return []

    def _end_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1].put(None)

    def _stream(
        self,
        stored: SimpleQueue[int | None],
        piece: Callable[[list[ShippedFile], bool, str], Record],
        send: Callable[[Record], None],
        progress: Progress,
    ) -> None:
        pace, answered, done, total = Pace(), 0, 0, self._shipping.size
        try:
            for files, cost in self._pieces(pace):
                while not pace.has_room or not stored.empty():
                    if (count := stored.get()) is None:
                        return
                    for _ in range(count - answered):
                        pace.answered(time.monotonic())
                    answered = count
                pace.sent(cost, time.monotonic())
                send(piece(files, False, ""))
                done += cost - FILE_COST * len(files)
                progress("shipping", min(done, max(total - 1, 0)), total)
            problem = ""
        except PyrunError as error:
            problem = error.message
        except Exception as error:  # The nodes must not wait for ever.
            traceback.print_exc()
            problem = f"A bug in pyrun ended the shipping: {error!r}."
        finally:
            progress("shipping", total, total)
        send(piece([], True, problem))

    def _pieces(self, pace: Pace) -> Iterator[tuple[list[ShippedFile], int]]:
        files, cost = [], 0
        for part in read_parts(self._held, self._on_disk, pace.piece_size):
            files.append(part)
            cost += len(part.data) + FILE_COST
            if cost >= pace.piece_size():
                yield files, cost
                files, cost = [], 0
        yield files, cost

    def _fetch(self, fetch: ship.Fetch, send: Callable[[Record], None]) -> None:
        try:
            from pyrun.client.fetching import Calls, fetch_results

            calls = Calls(fetch.ticket, send, self._answers)
            with suppress(DisconnectedError):  # The job was finished without us.
                told = fetch_results(
                    fetch.folders, self._shipping, calls, self._progress, self._began
                )
                send(ship.Fetched(fetch.ticket, *told))
        except Exception as error:  # The head must not wait for ever.
            traceback.print_exc()
            send(_unfetched(fetch, f"A bug in pyrun ended the fetching: {error!r}."))


def _unfetched(fetch: ship.Fetch, problem: str) -> ship.Fetched:
    notes = [Note(ship.kept_in(folder), [host]) for host, folder in fetch.folders]
    return ship.Fetched(fetch.ticket, notes, problem)
