"""The daemon's hold on a process that hosts libpmix (host.py): its start, its link and its end."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from pyrun.orted import snapshot
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.orted.running import background
from pyrun.orted.system.subreaper import known_children
from pyrun.orted.wireup.pmix.discovery import Library
from pyrun.protocol.link import StreamLink, attach
from pyrun.protocol.record import Record

# It must find pyrun as we did, which may be through a folder that a Python caller added.
_BOOT = (
    "import os, sys; os.setsid(); sys.path[:] = sys.argv[1:]; "
    "from pyrun.orted.wireup.pmix.host import main; main()"
)
_BOOT_FROM_IMAGE = (
    "import sys; _, pid, library, folder, boot, *path = sys.argv; sys.path[:] = path; "
    "from pyrun.orted.wireup.pmix.image import main; "
    "main(int(pid), library, folder, ['-P', '-c', boot, *path])"
)
_LAST_WORDS = 2000  # Bytes of its stderr that a report shows.
_PATIENCE = 2.0  # Seconds that it has to clean up.


class _Child(NamedTuple):
    pid: int
    connection: socket.socket
    stderr: socket.socket


def _spawn(library: Library) -> _Child:
    ours, theirs = socket.socketpair()
    stderr, its_stderr = socket.socketpair()
    with theirs, its_stderr:
        actions = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_DUP2, its_stderr.fileno(), 1),
            (os.POSIX_SPAWN_DUP2, its_stderr.fileno(), 2),
        ]
        boot = [_BOOT]
        if library.container:
            boot = [_BOOT_FROM_IMAGE, str(library.container), library.path, library.copy, _BOOT]
        argv = [sys.executable, "-P", "-c", *boot, *snapshot.python_path()]
        env = os.environ | library.env
        # A scheduler may signal every process of a job. It stays until the daemon is gone.
        pid = os.posix_spawn(argv[0], argv, env, file_actions=actions, setsigmask=FOR_RANKS)
    known_children.add(pid)
    return _Child(pid, ours, stderr)


class _Spare:
    """A host that has done its imports, and waits for the daemon's next job that needs one."""

    def __init__(self) -> None:
        self._child: _Child | None = None
        self._env: dict[str, str] = {}  # The loader reads it only as a process starts.
        self._asked = 0

    def take(self, library: Library) -> _Child | None:
        if library.container:
            return None
        self._asked += 1
        gone = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        if self._child and (library.env != self._env or os.waitid(os.P_PID, self._child.pid, gone)):
            self._drop()
        child, self._child = self._child, None
        return child

    def renew(self, library: Library) -> None:
        """A daemon that has needed only one host is most likely that of a single job."""
        if self._child or self._asked < 2 or library.container:
            return
        try:
            self._child, self._env = _spawn(library), library.env
        except OSError:
            pass  # The job that needs one will tell.

    async def close(self) -> None:
        self._asked = 0
        self._drop()

    def _drop(self) -> None:
        child, self._child = self._child, None
        if child:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)
            known_children.discard(child.pid)
            child.connection.close()
            child.stderr.close()


spare = _Spare()


class HostProcess:
    def __init__(
        self,
        library: Library,
        on_message: Callable[[Record], None],
        on_end: Callable[[str], None],
    ) -> None:
        """`on_end` gets a sentence or more on how it ended, once it has been reaped."""
        self._on_end = on_end
        self._unsent: list[Record] | None = []
        self._link = StreamLink("the PMIx server")
        self._link.on_message, self._link.on_close = on_message, self._reap
        self._killer: asyncio.TimerHandle | None = None
        self._words = b""
        self.pid, ours, self._stderr = spare.take(library) or _spawn(library)
        self._stderr.setblocking(False)
        asyncio.get_running_loop().add_reader(self._stderr.fileno(), self._read_stderr)
        background(self._connect(ours))

    def send(self, message: Record) -> None:
        if self._unsent is None:
            self._link.send(message)
        else:
            self._unsent.append(message)

    def expect_end(self) -> None:
        """It has no job left, and so leaves; unless libpmix is stuck."""
        self._killer = asyncio.get_running_loop().call_later(_PATIENCE, self._link.abort, "")

    async def _connect(self, connection: socket.socket) -> None:
        await attach(self._link, connection)
        unsent, self._unsent = self._unsent or [], None
        for message in unsent:
            self._link.send(message)

    def _read_stderr(self) -> None:
        try:
            data = self._stderr.recv(1 << 20)  # More than the socket holds.
        except BlockingIOError:
            return
        self._words = (self._words + data)[-_LAST_WORDS:]
        if not data:
            asyncio.get_running_loop().remove_reader(self._stderr.fileno())

    def _reap(self, _: str) -> None:
        if self._killer:
            self._killer.cancel()
        os.kill(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        known_children.discard(self.pid)
        self._read_stderr()
        asyncio.get_running_loop().remove_reader(self._stderr.fileno())
        self._stderr.close()
        killed = f"It was killed by {signal.Signals(-code).name}." if -32 < code < 0 else ""
        self._on_end(f"{killed} {self._words.decode(errors='replace')}".strip())
