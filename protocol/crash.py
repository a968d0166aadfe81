"""What the nodes find out about a failure afterwards: where a rank crashed, and who said why."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from pyrun.protocol.record import Record
from pyrun.protocol.stacks import Frame

_MOST_REASONS = 16
_INSTALLED = re.compile(
    r"/(?:site|dist)-packages/|/lib/python3|^/usr/include/|^<frozen "
    r"|/[Pp]ython-[-\w.]+/(?:Modules|Objects|Python|Include)/"  # Where Python was compiled.
)


class Crash(Record):
    frames: list[Frame] = []  # The outermost call first: Python's, then the native ones.
    signal: int = 0  # What it got there, if we know.
    core: str = ""  # The path of its core file, on its host.
    note: str = ""  # On a core that has no such path, or on how to get more than these frames.
    words: bytes = b""  # The end of its stderr, without the backtrace that `frames` replace.

    @property
    def place(self) -> Frame | None:
        """The innermost call in the user's own source, or else the nearest thing to that."""
        with_line = [frame for frame in self.frames if frame.line]
        own = [frame for frame in with_line if not _INSTALLED.search(frame.file)]
        at_hand = [frame for frame in own if frame.source]
        return next(reversed(at_hand or own or with_line or self.frames), None)

    @property
    def where(self) -> str:
        """` at solver.c:7 in smooth`, to end a sentence; or nothing."""
        place = self.place
        if place and place.line:
            return f" at {os.path.basename(place.file)}:{place.line} in {place.function}"
        return f" in {place.function}" if place and place.function != "??" else ""


class Reason(Record):
    """The end of a rank's output, which reads like an error message."""

    job: int
    rank: int
    host: str
    pid: int
    failed: bool
    time: float  # When it was read, on the head's clock.
    stream: Literal["stdout", "stderr"]
    text: str  # From the line of the message on.


def first_reasons(reasons: Iterable[Reason]) -> list[Reason]:
    """Those that are worth passing up the tree, the likeliest first."""
    return sorted(reasons, key=lambda each: (not each.failed, each.time))[:_MOST_REASONS]
