"""A sweep's files: its journal, and each case's output and result. All of this blocks."""

import glob
import json
import math
import os
import re
import shutil
import time
from contextlib import suppress
from typing import IO, Any

from pyrun.orted.system.journal import Journal
from pyrun.protocol import journal
from pyrun.protocol.folder import write_all
from pyrun.protocol.sweeps import Sweep

MAX_RESULT = 1 << 16
_OPEN_FILES = 128
_SCRIPTS = (".py", ".sh", ".R", ".jl", ".m", ".pl", ".rb", ".js", ".lua")
_AGAIN = b"--- pyrun: The case runs again ---\n"
# Ten times as fast as parsing. No proper part of a line matches, since "ended" comes last.
_ENDED = re.compile(rb'^\{"case":"([^"\0\n]+)","status":(\d+),[^\0\n]*"ended":[\d.]+\}$', re.M)


class SweepFiles:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._mode = 0o666 & ~sweep.spec.umask
        self.journal = Journal(sweep.journal)
        self.folder = journal.folder_of(sweep.journal)
        # A name of its own for each run, so that no case finds an earlier one's result.
        self.results = f"{self.folder}/.results-{os.urandom(4).hex()}"
        self._open: dict[str, int] = {}
        self._begun: set[str] = set()

    def open(self, title: list[str]) -> tuple[dict[int, bool], list[str]]:
        """Whether each case that has ended succeeded, by the hash of its name; and notices."""
        sweep, notices = self._sweep, []
        self.journal.lease(patient=sweep.resume)
        found = self.journal.read("sweep", _outcomes if sweep.resume else lambda _: {})
        if found and not sweep.resume:
            aside, found = self.journal.move_aside(), None
            notices.append(f"An earlier journal is now {aside}. To go on with one, give --resume.")
        elif found and found[0].get("command") != title:
            notices.append(f"{sweep.journal} was begun by another command. Its cases still count.")
        elif sweep.resume and not found and (others := _alike(sweep.journal)):
            notices.append(
                "This command has no journal yet, so all cases run. If it is to go on with an "
                f"earlier one, give --journal, such as {others[-1]}."
            )
        if found and any(ok or not sweep.retry_failed for ok in found[1].values()):
            notices += (
                f"{name} has changed since the sweep began, and earlier results are kept. "
                "To run all cases again, leave out --resume and --retry-failed."
                for name in _changed_programs(sweep, found[0].get("started"))
            )
        self.journal.open(
            None if found else journal.header("sweep", command=title, started=time.time())
        )
        os.makedirs(self.results)
        for entry in os.scandir(self.folder):
            if entry.name.startswith(".results-") and entry.path != self.results:
                shutil.rmtree(entry.path, ignore_errors=True)
        return found[1] if found else {}, notices

    def write(self, path: str, data: bytes) -> None:
        if path not in self._open:
            if len(self._open) >= _OPEN_FILES:
                os.close(self._open.pop(next(iter(self._open))))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._open[path] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, self._mode)
            if path not in self._begun and os.fstat(self._open[path]).st_size:
                data = _AGAIN + data
            self._begun.add(path)
        try:
            write_all(self._open[path], data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def end_output(self, paths: set[str]) -> None:
        self._begun -= paths
        for path in paths & self._open.keys():
            os.close(self._open.pop(path))  # NFS tells of a full disk only now.

    def record(self, entry: dict[str, Any], paths: set[str]) -> bytes:
        """Raises OSError unless the case's output and its line are both written."""
        self.end_output(paths)
        path = f"{self.results}/{entry['case']}.json"
        if (result := _read_result(path)) is not None:
            entry |= result
        line = self.journal.append(entry | {"ended": round(time.time(), 3)})
        if result is not None:
            with suppress(OSError):
                os.unlink(path)
        return line

    def close(self) -> None:
        try:
            self.end_output(set(self._open))
            shutil.rmtree(self.results, ignore_errors=True)
            with suppress(OSError):  # Unless some case has printed something.
                os.rmdir(self.folder)
        finally:
            self.journal.close()


def _changed_programs(sweep: Sweep, since: object) -> list[str]:
    """Programs and scripts only: any other argument may be a file that the cases write."""
    changed = []
    for app in sweep.spec.apps:
        script = next((word for word in app.argv[1:] if word.endswith(_SCRIPTS)), "")
        for word in filter(None, (app.argv[0] * ("/" in app.argv[0]), script)):
            with suppress(OSError):
                modified = os.path.getmtime(os.path.join(app.cwd, word))
                if isinstance(since, int | float) and modified > since:
                    changed.append(os.path.basename(word))
    return list(dict.fromkeys(changed))


def _alike(path: str) -> list[str]:
    """The journals that were named after the same program, the latest last."""
    stem, count = re.subn(r"-[0-9a-f]{8}\.jsonl$", "", path)
    found = glob.glob(f"{glob.escape(stem)}-????????.jsonl") if count else []
    return sorted((each for each in found if each != path), key=os.path.getmtime)


def _outcomes(file: IO[bytes]) -> dict[int, bool]:
    outcomes = {}
    while block := file.read(1 << 22) + file.readline():
        for name, status in _ENDED.findall(block):
            outcomes[hash(name.decode("ascii", "replace"))] = status == b"0"
    return outcomes


def _read_result(path: str) -> dict[str, Any] | None:
    """The keys to add to the case's line. A result that cannot be used is kept as text."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_RESULT + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        return {"bad_result": f"PYRUN_RESULT cannot be read: {error.strerror}."}
    if len(data) > MAX_RESULT:
        return {"bad_result": f"PYRUN_RESULT is larger than {MAX_RESULT >> 10} KiB."}
    try:
        found = json.loads(data, parse_constant=str, parse_float=_finite)
    except (ValueError, RecursionError):
        found = None
    if isinstance(found, dict):
        return {"result": found}
    return {"bad_result": f"PYRUN_RESULT is not a JSON object: {data.decode(errors='replace')}"}


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text
