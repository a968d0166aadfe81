"""Running one of a launcher's commands: handing its daemons the key, and seeing how far they get.

The command line is the same fixed program for every daemon. It prints a mark at each step, and
reads all the rest from stdin as data, so nothing of the user's passes through a login shell.
"""

import asyncio
import json
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing, suppress
from typing import Any

from pyrun.orted.launchers import Command
from pyrun.orted.launchers.ssh_log import SshLog, without_ssh_lines
from pyrun.orted.system.pipes import Pipes
from pyrun.orted.system.subreaper import known_children
from pyrun.orted.tree.marks import IMPORTED, NO_INPUT, PYTHON
from pyrun.protocol.membership import StartFailure
from pyrun.protocol.settings import UniverseSettings

_PROGRAM = (
    f'import sys;del sys.path[0];print("{PYTHON}",flush=True);import json;'
    f'start=json.loads(sys.stdin.read().strip() or sys.exit(print("{NO_INPUT}") or 1));'
    'sys.path[:0]=start["path"];'
    "from pyrun.orted.node.boot import main;main(start)"
)
# For each `read` in the user's ~/.bashrc. JSON may begin with blank lines.
_BLANK_LINES = b"\n" * 16
_KEPT = 4096
_LAST_WORDS = 0.5  # Seconds after an exit, in case something that it left holds the pipes open.


def daemon_argv(settings: UniverseSettings) -> list[str]:
    return [*(settings.remote_python or [sys.executable]), "-E", "-c", _PROGRAM]


class Remote(asyncio.SubprocessProtocol):
    def __init__(
        self,
        command: Command,
        start: Callable[[], Awaitable[dict[str, Any]]],
        others: Collection["Remote"] = (),
    ) -> None:
        """`start` gives what a daemon needs to find us, once there is a key."""
        self.command = command
        self.relaying = False  # Its daemons are in: whatever it says now is news.
        self._start = start
        self._others = others  # Those that run at the same time.
        self._marks = {PYTHON: 0, NO_INPUT: 0, IMPORTED: 0}
        self._stdout, self._stderr = b"", SshLog()
        self._status: int | None = None
        self._got_in = 0.0  # When.
        self._words_before = b""  # Of another program, which was tried first.

    async def run(self) -> None:
        """Return when the command has ended for good. Cancelling kills it."""
        delay = 0.1
        while True:
            began = time.monotonic()
            await self._run_once()
            if self._marks[PYTHON]:
                return
            if (other := self.command.fallback) and other[0].encode() in self._stderr.words():
                if other[1].argv[0] != self.command.argv[0]:
                    self._words_before = self._stderr.words()
                self.command = other[1]
                continue
            if not (self._stderr.was_turned_away() or await self._was_crowded_out(began)):
                return
            await asyncio.sleep(delay * (1 + os.urandom(1)[0] / 256))
            delay = min(2 * delay, 2)

    async def _was_crowded_out(self, began: float) -> bool:
        """A ProxyCommand may not say why it ended. If it let in another of ours, it was busy."""
        proxy = self._proxy()
        while proxy and self._stderr.was_cut_off():
            if any(o._got_in > began and o._proxy() == proxy for o in self._others):
                return True
            under_way = (o for o in self._others if not o._got_in and o._status is None)
            if not any(other._proxy() == proxy for other in under_way):
                break
            await asyncio.sleep(0.1)
        return False

    def _proxy(self) -> bytes | None:
        return self._stderr.proxy(self.command.hosts[0])

    def failure(self, hosts: list[str], address: str) -> StartFailure:
        """Why these of its hosts have not come, as far as can be told."""
        everyone, words = len(self.command.hosts), self._stderr.words()[-_KEPT:]
        failure = StartFailure(
            hosts,
            "launcher",
            os.path.basename(self.command.argv[0]),
            (self._words_before + words).decode(errors="replace").strip(),
            timed_out=self._status is None,
            address=address,
        )
        cause, found, _ = failure.words.partition("srun: error: Application launch failed")
        if found:  # The lines before it name the node. srun then kills the daemons that did start.
            return failure.replace(words=cause.strip() or failure.words)
        if self._marks[IMPORTED] >= everyone:
            return failure.replace(step="connect")
        if self._marks[NO_INPUT]:
            return failure.replace(step="stdin")
        if self._marks[PYTHON] > self._marks[IMPORTED]:
            return failure.replace(step="import")
        # ssh keeps 255 for itself. srun has no such status, but says so when exec fails.
        ran = everyone == 1 and self._status not in (None, 255)
        ran = ran and b"error: executing task of job" not in words  # qrsh's own.
        if b"execve(" in words or (ran and not self.command.name_variable):
            return failure.replace(step="interpreter")
        return failure

    async def _run_once(self) -> None:
        self._status, self._stdout, self._stderr = None, b"", SshLog()
        self._heard, self._exited = asyncio.Event(), asyncio.Event()
        with closing(Pipes(self._received)) as pipes:
            try:
                transport = await pipes.spawn(self, self.command.argv, self.command.env)
            except OSError as error:
                self._status = 255
                self._stderr.feed(f"{self.command.argv[0]}: {error.strerror}".encode())
            else:
                await self._watch(transport, pipes)

    async def _watch(self, transport: asyncio.SubprocessTransport, pipes: Pipes) -> None:
        pid = transport.get_pid()
        known_children.add(pid)
        try:
            await self._hand_over(pipes)
            await self._exited.wait()
            await _within(_LAST_WORDS, pipes.drained)
            self._status = transport.get_returncode()
        finally:
            if not self._exited.is_set():
                with suppress(ProcessLookupError):  # The loop tells of an exit a turn after it.
                    transport.send_signal(signal.SIGTERM)  # Only so does srun take its step along.
                await _within(2, self._exited)
            transport.close()
            known_children.discard(pid)

    async def _hand_over(self, pipes: Pipes) -> None:
        pipes.write(_BLANK_LINES)
        await self._heard.wait()
        start = await self._start() | {
            "name": self.command.hosts[0],
            "name_variable": self.command.name_variable,
            "given": self.command.env and dict(self.command.env),
            "origin": [os.uname().nodename, sorted(os.sched_getaffinity(0)), os.nice(0)],
        }
        pipes.write(json.dumps(start).encode() if self._marks[PYTHON] else b"", last=True)

    def _received(self, descriptor: int, data: bytes) -> None:
        if descriptor == 1:  # Login scripts print here too.
            lines, _, self._stdout = (self._stdout[-_KEPT:] + data).rpartition(b"\n")
            for mark in self._marks:
                self._marks[mark] += lines.count(mark.encode())
            if self._marks[PYTHON]:
                self._got_in = self._got_in or time.monotonic()
                self._heard.set()
        elif self.relaying:
            try:
                # ssh's troubles are no news now: if they matter, the link is lost too.
                os.write(2, without_ssh_lines(data))
            except OSError:
                pass
        else:
            self._stderr.feed(data)

    def process_exited(self) -> None:
        self._heard.set()
        self._exited.set()


async def _within(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
