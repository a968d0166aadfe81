"""Writing the ranks' output to our own streams, with prefixes if asked for."""

import os
import stat
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pyrun.launcher.display.messages import (
    STDERR,
    STDOUT,
    STREAM_NAMES,
    WriteError,
    behind_tee,
    write_all,
    write_stream,
)
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol.client import Printed
from pyrun.protocol.jobmap import JobMap

if TYPE_CHECKING:
    from pyrun.launcher.display.bars import Bars

OutputError = WriteError | BrokenPipeError


class Screen:
    """Our stdout and stderr. If one fails, `on_loss` hears of it, and the other goes on."""

    def __init__(self, display: DisplayOptions, on_loss: Callable[[OutputError], None]) -> None:
        self._display, self._on_loss = display, on_loss
        self._lost: set[int] = set()
        self._prefixed = bool(display.prefix or display.timestamp)
        self._open_lines: dict[int, tuple[int, int]] = {}  # By stream: whose line is unfinished.
        self._shares_terminal = False  # Several ranks' stderr goes to one.
        self._bars: Bars | None = None

    def beside_prefix(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """The size of a terminal, less the room for a prefix: a bar takes all that it is given."""
        width = len(self._prefix(0, 1, "999", STDERR))
        return (size[0], size[1] - width) if size and size[1] > 2 * width else size

    def begin(self, family_number: int, job_map: JobMap) -> None:
        """A job is launched."""
        movable = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"
        self._shares_terminal = movable and (job_map.size > 1 or family_number > 1)

    def patience(self) -> float | None:
        """Seconds until `flush` is due, if any output is held back."""
        return self._bars.patience() if self._bars else None

    def flush(self) -> None:
        """Write the output that is held back."""
        if self._bars:
            self._bars.draw(lambda: not self._is_in_a_line())

    def finish(self) -> None:
        """An attempt's output is complete."""
        self.flush()
        if self._bars:
            self._bars.leave()

    def write(self, printed: Printed, family_number: int, label: bytes = b"") -> None:
        """`family_number` is 1 for the submitted job, and counts on through those it spawns.

        Each line gets the `label` after any other prefix.
        """
        data, stream, source = printed.data, printed.stream, (family_number, printed.rank)
        if not self._display.shows(printed.rank):
            return
        prefix = label
        if self._prefixed:
            prefix = self._prefix(printed.time, family_number, printed.rank, stream) + label
        if stream != STDERR or not self._shares_terminal or not self._to_bars(source, prefix, data):
            self._write(stream, source, prefix, data)
        self.flush()

    def _to_bars(self, source: tuple[int, int], prefix: bytes, data: bytes) -> bool:
        may_begin = (
            not data.strip(b"\n") or data.endswith(b"\x1b[A") or b"\r" in data.replace(b"\r\n", b"")
        )
        if may_begin and not self._bars:
            from pyrun.launcher.display.bars import Bars

            self._bars = Bars(partial(self._write, STDERR))
        return bool(self._bars and self._bars.take(source, prefix, data, may_begin))

    def _write(self, stream: int, source: tuple[int, int], prefix: bytes, data: bytes) -> None:
        if self._bars and _may_reach_terminal(stream):
            self._bars.hide()
        earlier = self._open_lines.pop(stream, None)
        ends_line = data.endswith(b"\n")
        if not ends_line:
            self._open_lines[stream] = source
        if prefix:
            lead = b"" if earlier == source else prefix if earlier is None else b"\n" + prefix
            tagged = memoryview(data.replace(b"\n", b"\n" + prefix))
            data = b"".join((lead, tagged[: -len(prefix)] if ends_line else tagged))
        self._put(stream, data)

    def _put(self, stream: int, data: bytes) -> None:
        if stream in self._lost:
            return
        try:
            write_stream(stream, data)
        except (WriteError, BrokenPipeError) as error:
            if not behind_tee.get(stream):
                self._lost.add(stream)
            self._on_loss(error)

    def make_room(self) -> None:
        """Before words of our own: begin them on a line of their own."""
        try:
            if self._bars:
                self._bars.leave()
            if self._is_in_a_line():
                self._open_lines.clear()
                write_all(STDERR, b"\n")
        except OSError:
            pass

    def _is_in_a_line(self) -> bool:
        return STDERR in self._open_lines or (bool(self._open_lines) and os.isatty(STDOUT))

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


def _may_reach_terminal(stream: int) -> bool:
    """Behind a pipe there may be a `tee` or a `grep`."""
    return os.isatty(stream) or stat.S_ISFIFO(os.fstat(stream).st_mode)
