"""What the tools print: tables for people, and JSON for programs.

Names, commands and values are users' text. Every cell is made printable here, and none is markup.
"""

import json
import shutil
import signal
import sys
from collections.abc import Collection, Iterable, Sequence

import click

from pyrun.launcher.display.messages import printable, write_all
from pyrun.protocol.errors import PyrunError

_STDOUT = 1
_GAP = "  "
_NARROWEST = 8  # A column that gives way keeps this much.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def show(*lines: str) -> None:
    text = "".join(f"{line}\n" for line in lines)
    try:
        write_all(_STDOUT, text.encode(sys.getfilesystemencoding(), "backslashreplace"))
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)  # As with any program before `| head`.
    except OSError as error:
        raise PyrunError(f"Cannot write the output: {error.strerror}.") from None


def show_json(document: object, indent: int | None = 2) -> None:
    show(json.dumps(document, indent=indent))


def cell(value: object) -> str:
    """One line of text, whatever the value holds."""
    text = "-" if value is None or value == "" else str(value)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def screen_width() -> int | None:
    """None if the output is for a program, which gets every cell whole."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def table(
    heads: str,
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    elastic: Collection[str] = (),
    width: int | None = None,
) -> list[str]:
    """The lines of a table. To fit `width`, the widest of the `elastic` columns are cut short."""
    from rich.cells import cell_len

    names = heads.split()
    cells = [names, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if width and (giving := [index for index, name in enumerate(names) if name in elastic]):
        widths = [min(w, width) for w in widths]
        for _ in range(sum(widths) + len(_GAP) * (len(names) - 1) - width):
            widest = max(giving, key=widths.__getitem__)
            widths[widest] -= widths[widest] > _NARROWEST

    def fit(text: str, name: str, room: int) -> str:
        text = clip(text, room)
        padding = " " * (room - cell_len(text))
        return padding + text if name in right else text + padding

    return [_GAP.join(map(fit, row, names, widths)).rstrip() for row in cells]


def clip(text: str, room: int) -> str:
    from rich.cells import cell_len, set_cell_size

    return text if cell_len(text) <= room else set_cell_size(text, room - 3) + "..."


def duration(seconds: float) -> str:
    """As ps shows it: 0:07, 12:30, 3:04:05, 2-03:04:05."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def size(count: float) -> str:
    """Bytes, as `ls -h` shows them."""
    for unit in "BKMGT":
        if count < 1000 or unit == "T":
            break
        count /= 1024
    return f"{count:.1f}{unit}" if count < 10 and unit != "B" else f"{count:.0f}{unit}"
