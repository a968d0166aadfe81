"""One pty, and the terminal that may be attached to it. It is read only while there is one."""

import asyncio
import os
import termios
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

from pyrun.orted.diagnose.observed import JobOutput
from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import consoles
from pyrun.protocol.calls import HEAD, Reply
from pyrun.protocol.errors import TIMED_OUT
from pyrun.protocol.report import FailureKind, RankExit
from pyrun.protocol.tree import Launch

_MOST_UNREAD = 1 << 20  # Bytes that were typed. More are dropped, as by a terminal.
How = Literal["resumed", "ended", "quit"]


class DebuggedRank(Protocol):
    rank: int
    pid: int
    exit: RankExit | None
    stdout: Any
    stderr: Any


class DebuggedJob(Protocol):
    job: int
    launch: Launch
    command: LocalCommand
    scope: Scope
    stopping: bool
    ended: bool

    @property
    def ranks(self) -> Mapping[int, DebuggedRank]: ...

    @property
    def output(self) -> JobOutput: ...

    @property
    def shepherd_pid(self) -> int | None: ...

    def fail(
        self, kind: FailureKind, status: int, rank: int | None, detail: str, remedy: str = ""
    ) -> None: ...


class Console:
    def __init__(
        self, job: DebuggedJob, rank: DebuggedRank, exchange: Exchange, pty: int, pid: int
    ) -> None:
        """It owns `pty`, the master's end. `pid` is the process that is being debugged."""
        self.rank, self.pid = rank, pid
        self.reason: consoles.Reason | None = None  # While it needs a terminal to go on.
        self.terminal: Incoming | None = None
        self.closed = False
        self._job, self._exchange, self._pty = job, exchange, pty
        self._loop = asyncio.get_running_loop()
        self._credit = 0
        self._unread = b""
        self._take_back: Callable[[], None] = lambda: None  # What the head was last told.
        os.set_blocking(pty, False)
        modes = termios.tcgetattr(pty)
        modes[1] &= ~termios.OPOST  # The user's terminal does that.
        modes[3] |= termios.NOFLSH
        modes[6][termios.VSUSP] = b"\0"  # No shell is there to continue it.
        termios.tcsetattr(pty, termios.TCSANOW, modes)

    def wait(self, reason: consoles.Reason) -> None:
        self.reason = reason
        self._send_ranks_output()
        if not self.terminal:
            self._tell_head(consoles.Waits(self._job.job, self.rank.rank, reason))

    def attach(self, request: consoles.Attach, call: Incoming) -> None:
        self.terminal, self._credit = call, 0
        call.on_cancel = self._job.scope.guard(self._left)
        self._tell_head(consoles.Attended(self._job.job, self.rank.rank))
        call.stream(consoles.Opened(self._exchange.address, self.pid, self.reason))
        self.resize(request.size)
        self.credit(consoles.WINDOW)

    def type(self, data: bytes) -> None:
        self._unread = (self._unread + data)[:_MOST_UNREAD]
        try:
            self._unread = self._unread[os.write(self._pty, self._unread) :]
        except BlockingIOError:
            pass
        except OSError:  # Nobody has the other end.
            self._unread = b""
        if self._unread:
            self._job.scope.add_writer(self._pty, self.type, b"")
        else:
            self._loop.remove_writer(self._pty)

    def resize(self, size: tuple[int, int]) -> None:
        termios.tcsetwinsize(self._pty, (size[0] & 0xFFFF, size[1] & 0xFFFF))

    def credit(self, size: int) -> None:
        self._credit += size
        if self._credit > 0:
            self._job.scope.add_reader(self._pty, self._read)

    def release(self, how: How) -> None:
        """End the terminal's turn, if there is one."""
        self._show_rest()
        self._loop.remove_reader(self._pty)
        terminal, self.terminal, self.reason = self.terminal, None, None
        if terminal:
            terminal.reply(consoles.Closed(how))
        self._take_back()

    def close(self, how: How) -> None:
        if not self.closed:
            self.release(how)
            self.closed = True
            self._loop.remove_writer(self._pty)
            self._hang_up()

    def _hang_up(self) -> None:
        os.close(self._pty)

    def _left(self) -> None:
        """The terminal has gone."""
        self.terminal = None
        self._loop.remove_reader(self._pty)
        self._take_back()

    def _show_rest(self) -> None:
        """All that the pty holds, whether or not there is credit for it."""
        floor = self._credit - 2 * consoles.WINDOW
        while self.terminal and self._credit > floor and self._read():
            pass

    def _read(self) -> bool:
        try:
            data = os.read(self._pty, consoles.WINDOW)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._show(data)
        if not data or self._credit <= 0:
            self._loop.remove_reader(self._pty)
        return bool(data)

    def _show(self, data: bytes) -> None:
        if self.terminal:
            self._credit -= len(data)
            self.terminal.stream(consoles.Shown(data))

    def _send_ranks_output(self) -> None:
        """What a step has printed belongs before the next prompt."""
        for stream in filter(None, (self.rank.stdout, self.rank.stderr)):
            self._job.output.catch_up(stream)

    def _tell_head(self, news: consoles.ForRank) -> None:
        earlier = self._take_back
        self._take_back = self._exchange.start(HEAD, news, self._job.scope.guard(self._hear))
        earlier()

    def _hear(self, reply: Reply) -> None:
        if not isinstance(news := reply.value, consoles.Unattended) or self.terminal:
            return
        if self.reason == "exception":
            self.close("ended")  # The rank then fails as it would have, and is the cause.
        else:
            self._job.fail("timeout", TIMED_OUT, None, news.text, news.remedy)
