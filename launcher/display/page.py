"""A report for a person, line by line, fitted to the terminal. A file gets each line whole.

All text is made printable here, for much of it comes from ranks and hosts.
"""

from pyrun.launcher.display.messages import painted, printable, terminal_width, wrapped

_NARROWEST = 20


class Page:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._columns = terminal_width(descriptor)
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def blank(self) -> None:
        self._lines.append("")

    def text(self, text: str, indent: int = 0, hang: int = 0, style: str = "") -> None:
        """Prose, which is wrapped. Its further lines are indented by `hang` more."""
        for line in self._wrap(text, indent, hang):
            self._add(line, indent, style)

    def item(self, label: str, style: str, margin: int, text: str) -> None:
        """Prose with a label in its margin."""
        first, *rest = self._wrap(text, margin, 0) or [""]
        self._lines.append(painted(label.ljust(margin), style, self._descriptor) + first)
        for line in rest:
            self._add(line, margin, "")

    def line(self, text: str, indent: int = 0, style: str = "", keep_end: bool = False) -> None:
        """One line, which is cut to fit."""
        text = _one_line(text)
        if self._columns and len(text) > (room := max(self._columns - indent, _NARROWEST)):
            text = f"...{text[3 - room :]}" if keep_end else f"{text[: room - 3]}..."
        self._add(text, indent, style)

    def _wrap(self, text: str, indent: int, hang: int) -> list[str]:
        text = _one_line(text)
        margin = " " * indent
        lines = wrapped(text, self._descriptor, margin, margin + " " * hang) if text else []
        return [line[indent:] for line in lines]

    def _add(self, text: str, indent: int, style: str) -> None:
        self._lines.append(
            " " * indent + (painted(text, style, self._descriptor) if style else text)
        )


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")
