"""A report for a person, line by line: fitted to the terminal, and coloured only on one.

All text is made printable here, for much of it comes from ranks and hosts.
"""

import os
import textwrap
from collections.abc import Iterable, Sequence

from pyrun.launcher.messages import printable
from pyrun.protocol.hostlist import fold, fold_numbers, split_items

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_WIDEST = 100
_MOST_RANGES = 8


class Page:
    def __init__(self, descriptor: int) -> None:
        try:
            self._columns = os.get_terminal_size(descriptor).columns or None
        except OSError:
            self._columns = None  # A file gets each line whole.
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._coloured = os.isatty(descriptor) and not plain
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def blank(self) -> None:
        self._lines.append("")

    def text(self, text: str, indent: int = 0, hang: int = 0, style: str = "") -> None:
        """Prose, which is wrapped. Its further lines are indented by `hang` more."""
        wrapped = textwrap.wrap(
            printable(text),
            max(min(self._columns or 80, _WIDEST) - indent, 20),
            subsequent_indent=" " * hang,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in wrapped:
            self._add(line, indent, style)

    def line(self, text: str, indent: int = 0, style: str = "", keep_end: bool = False) -> None:
        """One line, which is cut to fit a terminal."""
        text = printable(text).replace("\n", "\\n").replace("\t", " ")
        if self._columns and len(text) > (room := max(self._columns - indent, 20)):
            text = f"...{text[3 - room :]}" if keep_end else f"{text[: room - 3]}..."
        self._add(text, indent, style)

    def _add(self, text: str, indent: int, style: str) -> None:
        if style and self._coloured:
            text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
        self._lines.append(" " * indent + text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def hosts_of(hosts: Iterable[str]) -> str:
    """Folded, with blanks at which a long list can be wrapped."""
    return ", ".join(split_items(fold(sorted(hosts, key=lambda name: (len(name), name)))))


def ranks_on(ranks: Sequence[int], hosts: Iterable[str]) -> str:
    ranges = fold_numbers(ranks).split(",")
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES // 2 : -1] = ["..."]
    return f"rank{'s' * (len(ranks) > 1)} {','.join(ranges)} on {hosts_of(hosts)}"
