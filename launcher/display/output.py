"""Writing the ranks' output to our own streams, with prefixes if asked for."""

import os
import time

from pyrun.launcher.display.messages import STDERR, STDOUT, STREAM_NAMES, write_all, write_stream
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol.client import Printed
from pyrun.protocol.jobmap import JobMap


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
