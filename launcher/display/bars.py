"""Progress bars of several ranks on one terminal: each gets a row, below all other output.

A bar is redrawn with `\\r`, and tqdm reaches `position=N` by N newlines and as many moves up.
Several ranks that do so at once move one cursor, and ruin each other's rows. So their stderr is
read as bars and lines, and we alone move the cursor.

The cursor rests on the first bar, and we erase only from there down. Others write to the terminal
too, as in `pyrun ... | tee log`, and their lines would be lost if we counted rows upwards.
"""

import os
import re
import time
from collections.abc import Callable

from pyrun.launcher.display.messages import STDERR, write_stream

Source = tuple[int, int]  # A job's number in its family, and a rank.

_UP = b"\x1b[A"
_PLACED = re.compile(rb"(\n{1,999})(\r[^\n]*?)((?:\x1b\[A)+)")
_UNDECIDED = re.compile(rb"\n{1,999}(?:\r[^\n]*)?")  # The moves up may be yet to come.
_PIECE = re.compile(rb"[\r\n]|[^\r\n]+")
_ERASURE = re.compile(rb"\x1b\[[012]?K")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_STEERING = re.compile(rb"\x1b\[(?!A)[0-9;]*[A-HJST]")  # As by rich, which has its own layout.
_TO_DECIDE = 0.25  # Seconds.
_FRAME = 0.05
_LONGEST = 1 << 14  # Bytes of one row.


class _Rank:
    def __init__(self) -> None:
        self.prefix = b""
        self.bars: dict[int, bytes] = {}  # By position, other than 0.
        self.line = b""  # What its own cursor is on.
        self.is_bar = self.returned = False  # That line has had a \r; it was the last thing.
        self.undecided, self.since = b"", 0.0


class Bars:
    def __init__(self, write_lines: Callable[[Source, bytes, bytes], None]) -> None:
        """`write_lines` gets a prefix and what is no bar, and must `hide` them first."""
        self._write_lines = write_lines
        self._ranks: dict[Source, _Rank] = {}
        self._steering: set[Source] = set()
        self._shown = False
        self._stale, self._drawn = False, 0.0

    def take(self, source: Source, prefix: bytes, data: bytes, may_begin: bool) -> bool:
        """Returns False for output that is to be written as it is.

        `may_begin` says whether the data could be a rank's first bar.
        """
        if source not in self._steering and _STEERING.search(data):
            self._steering.add(source)
            self._retire(source)
        if source in self._steering or (source not in self._ranks and not may_begin):
            return False
        rank = self._ranks.setdefault(source, _Rank())
        rank.prefix = prefix
        self._read(source, rank, data, decide=False)
        return True

    def patience(self) -> float | None:
        """Seconds until `draw` is due."""
        due = [rank.since + _TO_DECIDE for rank in self._ranks.values() if rank.undecided]
        due += [self._drawn + _FRAME] if self._stale else []
        return min(due) - time.monotonic() if due else None

    def draw(self, room: Callable[[], bool]) -> None:
        """`room` says whether the cursor is at the start of a line."""
        now = time.monotonic()
        if now < self._drawn + _FRAME:
            return
        for source, rank in list(self._ranks.items()):
            if rank.undecided and now >= rank.since + _TO_DECIDE:
                self._read(source, rank, b"", decide=True)
            if not (rank.undecided or rank.line or rank.bars or rank.returned):
                del self._ranks[source]
        if self._stale and room():
            self._paint(self._fitted(self._all_rows()))
        self._stale, self._drawn = False, now

    def hide(self) -> None:
        """Others are about to write. The bars come back at the next `draw`."""
        if self._shown:
            self._paint([])
            self._drawn = time.monotonic()  # A pipe's reader needs a moment to show what it gets.
        self._stale = True

    def leave(self) -> None:
        """Make the bars ordinary lines, as they would have stayed on a terminal of their own."""
        for source in sorted(self._ranks):
            self._retire(source)
        self.hide()

    def _retire(self, source: Source) -> None:
        if rank := self._ranks.pop(source, None):
            self._read(source, rank, b"", decide=True)
            if rows := _rows_of(rank):
                self._write_lines(source, rank.prefix, b"".join(row + b"\n" for row in rows))

    def _read(self, source: Source, rank: _Rank, more: bytes, decide: bool) -> None:
        data, at, lines = rank.undecided + more, 0, bytearray()
        while at < len(data):
            if placed := data[at] == ord("\n") and _PLACED.match(data, at):
                position = len(placed[3]) // len(_UP)
                for _ in range(len(placed[1]) - position):
                    lines += _end_line(rank)
                rank.bars[position] = placed[2].rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST]
                at = placed.end()
                continue
            plain = rank.line and not rank.is_bar  # Its newline can only be its end.
            if (
                not (decide or plain)
                and len(data) - at < _LONGEST
                and _UNDECIDED.fullmatch(data, at)
            ):
                break
            piece = _PIECE.match(data, at)
            assert piece
            at = piece.end()
            if piece[0] == b"\r":
                rank.returned = True
                continue
            if piece[0] == b"\n":
                lines += _end_line(rank)
                continue
            if rank.returned and _COLOUR.sub(b"", piece[0]):  # A colour alone overwrites nothing.
                rank.line, rank.is_bar, rank.returned = b"", True, False
            rank.line += piece[0].replace(_UP, b"")
            if rank.is_bar and (position := piece[0].count(_UP)):  # We had given up waiting.
                rank.bars[position], rank.line, rank.is_bar = rank.line[:_LONGEST], b"", False
            elif len(rank.line) > _LONGEST:
                lines += rank.line
                rank.line = b""
        if at or not rank.undecided:
            rank.since = time.monotonic()
        rank.undecided, self._stale = data[at:], True
        if lines:
            self._write_lines(source, rank.prefix, bytes(lines))

    def _all_rows(self) -> list[bytes]:
        ranks = (self._ranks[source] for source in sorted(self._ranks))
        return [rank.prefix + row for rank in ranks for row in _rows_of(rank)]

    def _fitted(self, rows: list[bytes]) -> list[bytes]:
        """Rows that have scrolled off the screen could not be redrawn."""
        try:
            room = max((os.get_terminal_size(STDERR).lines or 24) - 1, 2)
        except OSError:  # It has hung up.
            return []
        if len(rows) <= room:
            return rows
        return [*rows[: room - 1], b"... and %d more bars" % (len(rows) - room + 1)]

    def _paint(self, rows: list[bytes]) -> None:
        """With wrapping off, a row that is too long is cut, and so stays one row."""
        up = b"\x1b[%dA" % len(rows) if rows else b""
        body = b"".join(b"\r\x1b[K%s\x1b[0m\n" % row for row in rows)
        if rows or self._shown:
            write_stream(STDERR, b"\x1b[?7l%s\x1b[?7h\r\x1b[J%s" % (body, up))
        self._shown = bool(rows)


def _rows_of(rank: _Rank) -> list[bytes]:
    rows = [rank.line, *(rank.bars[position] for position in sorted(rank.bars))]
    rows = [_ERASURE.sub(b"", row).rstrip(b" ") for row in rows]
    return [row for row in rows if _COLOUR.sub(b"", row)]


def _end_line(rank: _Rank) -> bytes:
    line = rank.line.rstrip(b" ") if rank.is_bar else rank.line
    if rank.is_bar and rank.bars:
        # tqdm prints a finished bar on the cursor's line, and leaves the one at its position.
        def likeness(position: int) -> tuple[int, int]:
            pairs = enumerate(zip(line, rank.bars[position], strict=False))
            return next((at for at, (one, other) in pairs if one != other), len(line)), position

        del rank.bars[max(rank.bars, key=likeness)]
    rank.line, rank.is_bar, rank.returned = b"", False, False
    return line + b"\n"
