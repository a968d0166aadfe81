"""Writing the ranks' output: to our own streams, with prefixes if asked for, and to files."""

import os
import time

from pyrun.launcher.invocation import DisplayOptions
from pyrun.launcher.messages import (
    STDERR,
    STDOUT,
    STREAM_NAMES,
    WriteError,
    write_all,
    write_stream,
)
from pyrun.protocol.client import Printed
from pyrun.protocol.jobmap import JobMap

_OPEN_FILES = 256


class Screen:
    """Our stdout and stderr. A closed pipe is raised as BrokenPipeError."""

    def __init__(self, display: DisplayOptions) -> None:
        self._display = display
        self._prefixed = bool(display.prefix or display.timestamp)
        self._open_lines: dict[int, tuple[int, int]] = {}  # By stream: whose line is unfinished.

    def begin(self, family_number: int, job_map: JobMap) -> None:
        """A job is launched."""

    def patience(self) -> float | None:
        """Seconds until `flush` is due, if any output is held back."""
        return None

    def flush(self) -> None:
        """Write the output that is held back."""

    def write(self, printed: Printed, family_number: int) -> None:
        """`family_number` is 1 for the submitted job, and counts on through those it spawns."""
        data, stream, source = printed.data, printed.stream, (family_number, printed.rank)
        if not self._display.shows(printed.rank):
            return
        earlier = self._open_lines.pop(stream, None)
        ends_line = data.endswith(b"\n")
        if not ends_line:
            self._open_lines[stream] = source
        if self._prefixed:
            prefix = self._prefix(printed.time, family_number, printed.rank, stream)
            lead = b"" if earlier == source else prefix if earlier is None else b"\n" + prefix
            tagged = memoryview(data.replace(b"\n", b"\n" + prefix))
            data = b"".join((lead, tagged[: -len(prefix)] if ends_line else tagged))
        write_stream(stream, data)

    def make_room(self) -> None:
        """Before words of our own: begin them on a line of their own."""
        if STDERR in self._open_lines or (self._open_lines and os.isatty(STDOUT)):
            self._open_lines.clear()
            try:
                write_all(STDERR, b"\n")
            except OSError:
                pass

    def _prefix(self, when: float, family_number: int, ranks: int | str, stream: int) -> bytes:
        text = ""
        if self._display.timestamp:
            clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
            text = f"[{clock}.{int(when % 1 * 1000):03}] "
        if self._display.prefix == "tag":
            text += f"[{family_number},{ranks}]<{STREAM_NAMES[stream]}>:"
        elif self._display.prefix == "label":
            job = f"{family_number}," if family_number > 1 else ""
            text += f"[{job}{ranks}] "
        return text.encode()


class Files:
    """--output-dir: DIR/rank.N.stdout and .stderr, with a spawned job's in DIR/job.J/."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._begun: set[str] = set()
        self._open: dict[str, int] = {}
        self._most_open = min(_OPEN_FILES, os.sysconf("SC_OPEN_MAX") // 2)
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise self._error(folder, error) from None

    def begin(self, family_number: int, size: int) -> None:
        """Empty a job's files, so that none is missing or holds an earlier run's output."""
        folder = self._folder_of(family_number)
        if folder in self._begun:
            return  # A restart adds to them.
        self._begun.add(folder)
        try:
            os.makedirs(folder, exist_ok=True)
            for rank in range(size):
                for name in STREAM_NAMES.values():
                    open(f"{folder}/rank.{rank}.{name}", "wb").close()
        except OSError as error:
            raise self._error(error.filename, error) from None

    def write(self, printed: Printed, family_number: int) -> None:
        path = (
            f"{self._folder_of(family_number)}/rank.{printed.rank}.{STREAM_NAMES[printed.stream]}"
        )
        try:
            if path not in self._open:
                if len(self._open) >= self._most_open:
                    os.close(self._open.pop(next(iter(self._open))))
                self._open[path] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            write_all(self._open[path], printed.data)
        except OSError as error:
            raise self._error(path, error) from None

    def _folder_of(self, family_number: int) -> str:
        return self._folder if family_number == 1 else f"{self._folder}/job.{family_number}"

    def _error(self, path: str, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write to {path}: {error.strerror}.", "Choose another --output-dir."
        )
