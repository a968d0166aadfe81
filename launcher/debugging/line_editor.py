"""A line with editing and history, fed with keys. There is no I/O here.

Python's readline cannot be used where output must be shown while a line is being typed.
"""

import codecs
import re

INTERRUPT, END = "\x03", "\x04"  # In place of a line.
_KEY = re.compile(r"\x1b\[[0-9;]*[@-~]|\x1bO.|\x1b[^\[O]|\r\n|[^\x1b]", re.DOTALL)
_AS_CONTROL = {"A": "\x10", "B": "\x0e", "C": "\x06", "D": "\x02", "H": "\x01", "F": "\x05"}
_AS_CONTROL |= {"1~": "\x01", "4~": "\x05", "3~": "delete"}
_LONGEST = 4000  # Bytes of a line that a pty takes.


class LineEditor:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("ignore").decode
        self._unfinished = ""  # The start of an escape sequence.
        self._left = self._right = ""  # Of the cursor.
        self._history: list[str] = []
        self._back = 0  # Lines, in the history.

    def feed(self, data: bytes) -> list[str]:
        """The lines that have been entered."""
        text, at, lines = self._unfinished + self._decode(data), 0, []
        for match in _KEY.finditer(text):
            if match.start() > at and len(text) - at < 8:
                break
            key, at = match[0], match.end()
            line = self._press(_AS_CONTROL.get(key[2:], "") if key[0] == "\x1b" else key[0])
            if line is not None:
                lines.append(line)
        self._unfinished = text[at:][-8:]
        return lines

    def picture(self, prompt: str, columns: int) -> str:
        """What draws the prompt and the line on one row. A long line scrolls sideways."""
        room = max(columns - len(prompt) - 1, 1)
        left = self._left[-room:]
        right = self._right[: room - len(left)]
        return f"\r{prompt}{left}{right}\x1b[K" + "\b" * len(right)

    def _press(self, key: str) -> str | None:
        left, right = self._left, self._right
        match key:
            case "\r" | "\n":
                if (line := left + right).strip() and [line] != self._history[-1:]:
                    self._history.append(line)
                self._left, self._right, self._back = "", "", 0
                return line
            case "\x03":
                self._left, self._right, self._back = "", "", 0
                return INTERRUPT
            case "\x04" if not left + right:
                return END
            case "\x04" | "delete":
                right = right[1:]
            case "\x7f" | "\b":
                left = left[:-1]
            case "\x01":
                left, right = "", left + right
            case "\x05":
                left, right = left + right, ""
            case "\x02":
                left, right = left[:-1], left[-1:] + right
            case "\x06":
                left, right = left + right[:1], right[1:]
            case "\x0b":
                right = ""
            case "\x15":
                left = ""
            case "\x17":
                left = re.sub(r"\S*\s*$", "", left, count=1)
            case "\x10" | "\x0e":
                step = 1 if key == "\x10" else -1
                self._back = min(max(self._back + step, 0), len(self._history))
                left, right = self._history[-self._back] if self._back else "", ""
            case _ if key.isprintable() and len((left + right).encode()) < _LONGEST:
                left += key
        self._left, self._right = left, right
        return None
