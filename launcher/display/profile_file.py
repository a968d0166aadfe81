"""--profile-to FILE: the ranks' samples, gathered into one file for speedscope.

All attempts of a job add up. The file appears whole or not at all, and replaces no other.
"""

import itertools
import json
import os
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from pyrun.launcher.display.hot_lines import Frame, Stacks, write_hot_lines
from pyrun.launcher.display.messages import STDERR, WriteError, say, write_text
from pyrun.launcher.display.page import Page
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.frames import unpack
from pyrun.protocol.phrases import counted
from pyrun.protocol.usage import RankProfile
from pyrun.protocol.version import RELEASE

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
Key = tuple[int, int]  # A job's number in its family, from 1, and a rank.


class ProfileFile:
    def __init__(self, path: str, copy_on: str = "") -> None:
        """A wrong path is refused now, and costs no run. Each copy writes a file of its own."""
        stem, extension = os.path.splitext(path)
        self._name = f"{stem}.{copy_on}{extension}" if copy_on else path
        self._main: dict[Key, Stacks] = {}
        self._others: dict[Key, Stacks] = {}
        self._hosts: dict[Key, str] = {}
        self._known: dict[Any, Any] = {}  # Most ranks have the same frames and stacks.
        try:
            self._path = os.path.realpath(self._name)  # The job may remake our directory.
            if not path or path.endswith("/") or not _is_free_or_plain(self._name):
                raise OSError(0, "It is not a plain file")
            tempfile.TemporaryFile(dir=os.path.dirname(self._path)).close()
        except OSError as error:
            raise self._cannot_write(error) from None
        beside_us = os.path.dirname(sys.executable)
        if not shutil.which("py-spy", path=f"{os.environ.get('PATH', '')}:{beside_us}"):
            # Now, and not only after a long run. It is no refusal, for the nodes may have it.
            say(
                "--profile-to needs py-spy, which this host lacks: pip install 'pyrun-orte[stacks]'"
            )

    def add(self, number: int, rank: int, host: str, data: bytes) -> None:
        if not isinstance(profile := unpack(data), RankProfile):
            raise ProtocolError("A rank's profile is not one.")
        frames = [self._known.setdefault(frame, frame) for frame in profile.frames]
        self._hosts[number, rank] = host
        for table, samples in (self._main, profile.main), (self._others, profile.others):
            stacks = table.setdefault((number, rank), Counter())
            for indexes, seconds in samples:
                stack = tuple(frames[index] for index in indexes)
                stacks[self._known.setdefault(stack, stack)] += seconds  # type: ignore[assignment]

    def finish(self, started: bool) -> None:
        """Write it, and show the hottest lines. Raises WriteError."""
        if not self._hosts and not started:
            return
        if not self._hosts:
            say(
                f"{self._name} was not written, for there are no samples. --profile-to sees Python "
                "processes that run for some tenths of a second; for other programs use --summary."
            )
            return
        page, earlier = Page(STDERR), None
        try:
            earlier = self._write()
        finally:  # The lines are of use without the file.
            for number in sorted({number for number, _ in self._hosts}):
                main, others = (
                    {rank: stacks for (job, rank), stacks in table.items() if job == number}
                    for table in (self._main, self._others)
                )
                whose = counted(len(main), "rank") + " of a spawned job" * (number > 1)
                page.text(f"pyrun: The hottest lines of {whose}:", style="strong")
                write_hot_lines(page, main, others)
            write_text(str(page))
        kept = f" The earlier file is now {earlier}." if earlier else ""
        say(f"The profile is in {self._name}, for speedscope.{kept}")

    def _write(self) -> str | None:
        """Returns the new name of the file that was there."""
        draft = f"{self._path}.{os.urandom(4).hex()}.new"
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)  # The job may have removed it.
            with open(draft, "x") as file:
                try:
                    self._dump(file)
                    file.flush()
                    earlier = self._set_aside()
                    os.rename(draft, self._path)
                except OSError:
                    os.unlink(draft)
                    raise
        except OSError as error:
            raise self._cannot_write(error) from None
        return earlier

    def _set_aside(self) -> str | None:
        if not os.path.exists(self._path):
            return None
        stem, extension = os.path.splitext(self._path)
        for number in itertools.count(1):
            try:  # Another run may be after the same name.
                open(name := f"{stem}.{number}{extension}", "x").close()
                break
            except FileExistsError:
                continue
        os.rename(self._path, name)
        return os.path.basename(name)

    def _dump(self, file: IO[str]) -> None:
        """A profile at a time: the text of all could be large."""
        frames: dict[Frame, int] = {}
        about = {"$schema": _SCHEMA, "exporter": f"pyrun@{RELEASE}", "activeProfileIndex": 0}
        file.write(json.dumps(about).removesuffix("}") + ', "profiles": [')
        for index, (name, stacks) in enumerate(self._profiles()):
            ordered = sorted(stacks)  # So that its "time order" is a flame graph too.
            weights = [round(stacks[stack], 6) for stack in ordered]
            samples = [[frames.setdefault(f, len(frames)) for f in stack] for stack in ordered]
            profile = {"type": "sampled", "name": name, "unit": "seconds"}
            span = {"startValue": 0, "endValue": sum(weights)}
            data = {"samples": samples, "weights": weights}
            file.write("," * bool(index) + json.dumps({**profile, **span, **data}))
        shared = [{"name": name, "file": path, "line": line} for name, path, line in frames]
        file.write(f'], "shared": {json.dumps({"frames": shared})}}}\n')

    def _profiles(self) -> Iterator[tuple[str, Stacks]]:
        if len(self._main) > 1:
            together: Stacks = Counter()
            for stacks in self._main.values():
                together.update(stacks)
            yield "all ranks", together
        for key, host in sorted(self._hosts.items()):
            number, rank = key
            name = f"rank {rank}{f' of spawned job {number}' * (number > 1)} on {host}"
            if self._main[key]:
                yield name, self._main[key]
            if self._others[key]:
                yield f"{name}: other threads and processes", self._others[key]

    def _cannot_write(self, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write the profile to {self._name!r}: {error.strerror}.",
            "Give --profile-to another file.",
        )


def _is_free_or_plain(path: str) -> bool:
    """/dev/stdout may lead to a plain file, which is not ours to move."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return True
    ours = any(os.path.samestat(found, os.fstat(stream)) for stream in (1, 2))
    return stat.S_ISREG(found.st_mode) and not ours
