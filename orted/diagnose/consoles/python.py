"""The console of a Python process that has come to pdb's prompt. inside/prompts.py is its end."""

import asyncio
import signal
import socket
from contextlib import suppress

from pyrun.orted.diagnose.consoles.console import Console, DebuggedJob, DebuggedRank, How
from pyrun.orted.inside import prompts
from pyrun.orted.inside.descendants import send_signal
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import consoles

# Seconds. A longer step may be waiting for a rank that needs its own turn, or for room to print.
_LONGEST_STEP = 2.0
_CTRL_C, _ERASE_LINE = b"\x03", b"\x15"


class PdbConsole(Console):
    def __init__(
        self,
        job: DebuggedJob,
        rank: DebuggedRank,
        exchange: Exchange,
        pid: int,
        pty: int,
        news: int,
    ) -> None:
        """On the socket `news`, the process says when it comes to the prompt and leaves it."""
        super().__init__(job, rank, exchange, pty, pid)
        self._news = socket.socket(fileno=news)
        self._in_turn = self._in_main_thread = self._stepped = False
        self._step: asyncio.TimerHandle | None = None
        self._last_line = b""
        job.scope.add_reader(news, self._read_news)

    def attach(self, request: consoles.Attach, call: Incoming) -> None:
        self._in_turn = request.in_turn
        super().attach(request, call)
        if self._last_line:  # An earlier terminal has left it at the prompt.
            self._show(self._last_line)

    def type(self, data: bytes) -> None:
        """The pty is not the rank's controlling terminal, so the kernel signals nobody."""
        if _CTRL_C in data and self._in_main_thread:
            send_signal(self.pid, signal.SIGINT)
            data = data.rpartition(_CTRL_C)[2]
        super().type(data.replace(_CTRL_C, _ERASE_LINE))

    def resize(self, size: tuple[int, int]) -> None:
        super().resize(size)
        send_signal(self.pid, signal.SIGWINCH)

    def release(self, how: How) -> None:
        if self._step:
            self._step.cancel()
        super().release(how)
        self._last_line = b""

    def _read_news(self) -> None:
        news = b""
        with suppress(ConnectionError):
            news = self._news.recv(256)
        if not news:
            self.close("ended")
        for word in news:
            if self._step:
                self._step.cancel()
            if word == prompts.STEPPING:
                self.reason, self._stepped = None, True
                self._show_rest()
                if self._in_turn or not self.terminal:
                    self._step = self._job.scope.call_later(_LONGEST_STEP, self.release, "resumed")
            elif word == prompts.CONTINUING:
                self._stepped = False
                self.release("resumed")
            elif word == prompts.FAILED:
                self._in_main_thread = True
                self.wait("exception")
            else:
                self._in_main_thread = word == prompts.STOPPED
                self.wait("step" if self._stepped else "breakpoint")
            with suppress(OSError):
                self._news.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _show(self, data: bytes) -> None:
        self._last_line = (self._last_line + data).rpartition(b"\n")[2][-1024:]
        super()._show(data)

    def _left(self) -> None:
        super()._left()
        if self.reason:
            self.wait(self.reason)

    def _hang_up(self) -> None:
        self._loop.remove_reader(self._news.fileno())
        self._news.close()
        super()._hang_up()
