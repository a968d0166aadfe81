"""The daemon's side of its shepherds: starting them, talking to them, and keeping empty ones."""

import asyncio
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pyrun.orted.early import EarlyShepherd
from pyrun.orted.inside import orders
from pyrun.orted.inside.descendants import send_signal
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.orted.running import background
from pyrun.orted.system.subreaper import kill_orphans, known_children

# It starts by path, so that it costs no site-packages and needs none. It makes its own session,
# which the posix_spawn of conda's and uv's Pythons cannot do for it.
_INSIDE = os.path.dirname(os.path.dirname(os.path.abspath(orders.__file__)))
_BOOT = (
    "import os, sys; os.setsid(); sys.path.append(sys.argv[1]); from inside.{} import main; main()"
)
_IDLE_SECONDS = 60.0  # After which all but one of the empty shepherds go.
_LEAVING = 8.0  # Seconds that shepherds have to kill their processes when the daemon leaves.


class ShepherdHandle:
    """Hands its user the shepherd's messages (inside/orders.py), or ("died",) at its death."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid = pid
        self.on_message: Callable[[tuple[Any, ...]], None] = lambda _: None
        self.alive = True
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._buffer = bytearray()
        self._held = b""
        self._unsent: deque[tuple[bytes, Sequence[int]]] = deque()
        self._loop.add_reader(descriptor, self._read)
        known_children.add(pid)

    @classmethod
    def start(cls, module: str = "shepherd", stdio: Sequence[int] = ()) -> "ShepherdHandle":
        """Run a module of inside/, with descriptors for its standard streams if it needs any."""
        argv = [sys.executable, "-I", "-S", "-c", _BOOT.format(module), _INSIDE]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            actions = [
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                *((os.POSIX_SPAWN_DUP2, each, number) for number, each in enumerate(stdio)),
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), orders.PMI_FD),
            ]
            held = FOR_RANKS  # Until it has its handlers.
            pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=actions, setsigmask=held)
            return cls(pid, ours.detach())

    def send(self, message: tuple[Any, ...], descriptors: Sequence[int] = ()) -> None:
        """Send an order. The descriptors are closed here once they have left."""
        self._unsent.append((self._held + orders.encode(message), descriptors))
        self._held = b""
        if len(self._unsent) == 1:
            self._write()
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._write_more)

    def send_with_next(self, message: tuple[Any, ...]) -> None:
        """For an order that another is about to follow: the shepherd is woken once."""
        self._held += orders.encode(message)

    def dismiss(self) -> None:
        """Have it kill whatever it holds, and leave."""
        if self.alive:
            self._socket.shutdown(socket.SHUT_WR)
            self.wake()

    def wake(self) -> None:
        """Somebody may have stopped it, as `pkill -STOP` would, and it would then obey nothing."""
        if self.alive:
            send_signal(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        """For one that does not answer. Its processes become ours, and are killed too."""
        if self.alive:
            self._disconnect()
            background(self._kill_orphans())

    def _write_more(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self._socket, [data], descriptors)
                else:
                    sent = self._socket.send(data)
            except BlockingIOError:
                return
            except OSError:  # It is dead or cannot be served; its user hears so from `_read`.
                sent = len(data)
                self.dismiss()
            for descriptor in descriptors:
                os.close(descriptor)
            if sent < len(data):
                self._unsent[0] = data[sent:], ()
            else:
                self._unsent.popleft()

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._disconnect()
            self._reap()
            return
        self._buffer += data
        for message in orders.take_messages(self._buffer):
            self.on_message(message)

    def _disconnect(self) -> None:
        self.alive = False
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._write()
        os.kill(self.pid, signal.SIGKILL)

    def _reap(self) -> None:
        """It has closed its files, and so is past anything that could hang."""
        _, status = os.waitpid(self.pid, 0)
        known_children.discard(self.pid)
        if status:
            background(self._kill_orphans())
        else:
            self._report_death()

    async def _kill_orphans(self) -> None:
        try:
            await kill_orphans(self.pid)
        finally:
            self._report_death()

    def _report_death(self) -> None:
        self.gone.set_result(None)
        self.on_message(("died",))


class ShepherdPool:
    def __init__(self, early: EarlyShepherd | None) -> None:
        self._all: set[ShepherdHandle] = set()
        self._idle: list[ShepherdHandle] = []
        self._trimming: asyncio.TimerHandle | None = None
        if early:
            self._idle.append(self.own(ShepherdHandle(*early)))

    def lease(self) -> ShepherdHandle:
        while self._idle:
            if (shepherd := self._idle.pop()).alive:
                shepherd.wake()
                return shepherd
        return self.own(ShepherdHandle.start())

    def release(self, shepherd: ShepherdHandle, reusable: bool) -> None:
        shepherd.on_message = lambda _: None
        if not reusable:
            shepherd.dismiss()
            return
        self._idle.append(shepherd)
        if len(self._idle) > 1 and not self._trimming:
            self._trimming = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._trim)

    async def close(self) -> None:
        """Return when every shepherd has left, with all its processes."""
        for shepherd in self._all:
            shepherd.dismiss()
        if self._all:
            await asyncio.wait([shepherd.gone for shepherd in self._all], timeout=_LEAVING)
        if late := [shepherd for shepherd in self._all if not shepherd.gone.done()]:
            for shepherd in late:
                shepherd.kill()
            await asyncio.wait([shepherd.gone for shepherd in late], timeout=1)

    def own(self, shepherd: ShepherdHandle) -> ShepherdHandle:
        """Have `close` see to it."""
        self._all.add(shepherd)
        shepherd.gone.add_done_callback(lambda _: self._all.discard(shepherd))
        return shepherd

    def _trim(self) -> None:
        self._trimming = None
        while len(self._idle) > 1:
            self._idle.pop(0).dismiss()
