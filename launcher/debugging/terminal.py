"""The user's terminal, while it is lent to a debugger. It is given back however we end."""

import fcntl
import os
import select
import termios
from contextlib import suppress
from typing import Any

from pyrun.launcher.display.messages import printable, wrapped, write_all
from pyrun.launcher.keyboard import KEYBOARD, in_background

# If our end of its stdin closes with nothing said, we were killed. It has no use for signals.
_GUARD = "trap '' HUP INT QUIT TERM; m=$(stty -g <&2); echo; read -r _ || stty $m <&2"
# What a debugger may have turned on, with what turns it off: pasting, a second screen, the mouse.
_MODES = {b"\x1b[?%dh" % mode: b"\x1b[?%dl" % mode for mode in (2004, 1049, 1000, 1006, 1)}


class Terminal:
    def __init__(self, descriptor: int, caller: int | None) -> None:
        self.descriptor = descriptor
        self.at_line_start = True
        self._caller = caller or os.getpid()
        self._saved: list[Any] | None = None
        self._guard: tuple[int, int] | None = None  # Its pid, and its stdin.
        self._to_undo: set[bytes] = set()

    @classmethod
    def find(cls, caller: int | None = None) -> "Terminal | None":
        """The first of our standard streams that is one. `caller` is for a deputy."""
        for number in 0, 2, 1:
            if os.isatty(number) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_RDWR:
                return cls(number, caller)
        return None

    @property
    def taken(self) -> bool:
        return self._saved is not None

    @property
    def available(self) -> bool:
        return os.isatty(self.descriptor) and not in_background(self._caller, self.descriptor)

    @property
    def size(self) -> tuple[int, int]:
        try:
            rows, columns = termios.tcgetwinsize(self.descriptor)
        except termios.error:
            rows = columns = 0
        return rows or 24, columns or 80

    def take(self) -> None:
        """Every key is then ours, but for Ctrl-\\: the way out if a debugger does not answer."""
        if self.taken:
            return
        KEYBOARD.acquire()
        self._saved = termios.tcgetattr(self.descriptor)
        with suppress(OSError):  # It only matters if we are killed.
            self._start_guard()
        modes = termios.tcgetattr(self.descriptor)
        modes[0] &= ~(termios.ICRNL | termios.INLCR | termios.IXON)
        modes[3] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
        modes[6][termios.VINTR] = modes[6][termios.VSUSP] = b"\0"
        modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
        termios.tcsetattr(self.descriptor, termios.TCSANOW, modes)

    def give_back(self) -> None:
        if self._saved is None:
            return
        self.end_turn()
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(self.descriptor, termios.TCSANOW, self._saved)
        self._saved = None
        KEYBOARD.release()
        if self._guard:
            (pid, stdin), self._guard = self._guard, None
            with suppress(OSError):
                os.write(stdin, b"\n")
                os.waitpid(pid, 0)
            os.close(stdin)

    def end_turn(self) -> None:
        """Leave the screen fit for others to write on."""
        self.write(b"".join(self._to_undo) + b"\n" * (not self.at_line_start))
        self.at_line_start = True

    def read(self) -> bytes | None:
        """What has been typed, if anything; None if the terminal has hung up."""
        if not select.select([self.descriptor], [], [], 0)[0]:
            return b""
        try:
            return os.read(self.descriptor, 4096) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def write(self, data: bytes) -> None:
        for on, off in _MODES.items():
            if data.rfind(on) > data.rfind(off):
                self._to_undo.add(off)
            elif off in data:
                self._to_undo.discard(off)
        if text := data.replace(b"\x1b[?2004l", b"").rstrip(b"\r"):
            self.at_line_start = text.endswith(b"\n")
        with suppress(OSError):
            write_all(self.descriptor, data)

    def say(self, text: str, command: str = "pyrun") -> None:
        """Here, and not on stderr, which may be a log."""
        lines = wrapped(f"{command}: {printable(text)}", self.descriptor)
        self.write("".join(f"{line}\n" for line in lines).encode())

    def _start_guard(self) -> None:
        (reader, stdin), (ready, writer) = os.pipe(), os.pipe()
        try:
            streams = (self.descriptor, 2), (reader, 0), (writer, 1)
            actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in streams]
            argv = ["/bin/sh", "-c", _GUARD, "pyrun-terminal"]
            self._guard = os.posix_spawn(argv[0], argv, os.environ, file_actions=actions), stdin
        finally:
            os.close(reader)
            os.close(writer)
            os.read(ready, 1)  # It has noted the modes.
            os.close(ready)
