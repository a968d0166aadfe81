"""The shepherd: it owns all the processes of one job on one node, and leaves none behind.

It spawns, signals and reaps on the daemon's orders (orders.py). As a subreaper it inherits whatever
the ranks detach, which is the only sure way to tell one job's strays from another's. When the
ranks have ended, or the daemon's socket closes, it kills them all. Then it may take another job.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import time

from . import litter, orders
from .descendants import become_subreaper, kill_descendants
from .spawn import Forked, Spawner, Unstartable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .orders import Message

_LINGER = 0.2  # For a `tee` or the like to write what the last rank gave it.
_AFTER_KILL = 5.0  # For ranks that are stuck in the kernel.
_BRIEF = 0.002  # A job that ends this soon is told of in one write, which wakes the daemon once.


class Flock:
    """One job's processes."""

    def __init__(self, spawner: Spawner, tell: Callable[[Message], None]) -> None:
        self.spawner = spawner
        self.litter: list[str] = []
        self._tell = tell
        self._ranks: dict[int, int] = {}  # By pid, until they are reaped.
        self._groups: list[int] = []  # Of stopped ranks that have been reaped.
        self._spawning = True
        self._stopped = False
        self._childless = True
        self._deadline: float | None = None

    def spawn(self, batch: list[Any], last: bool, descriptors: list[int]) -> None:
        spawned, given = [], iter(descriptors)
        for rank, app, variables, cpus, numbers in batch if self._spawning else ():
            pairs = [(next(given), number) for number in numbers]
            try:
                pid = self.spawner.spawn(app, variables, cpus, pairs)
            except Unstartable as error:
                self._tell(("unstartable", rank, *error.args))
                last = True
                break
            self._ranks[pid] = rank
            self._childless = False
            spawned.append((rank, pid, time.time()))
        self._spawning &= not last
        self._tell(("spawned", spawned))

    def signal(self, number: int) -> None:
        for group in [*self._ranks, *self._groups]:
            _signal_group(group, number)

    def stop(self, number: int) -> None:
        self.reap()  # One that has already exited did so by itself.
        self._spawning, self._stopped = False, True
        self.signal(number)
        # A suspended rank cannot run its handler, and would lose its chance to clean up.
        self.signal(_signal.SIGCONT)
        if number == _signal.SIGKILL:
            for pid in self._ranks:  # It may have moved to another group.
                try:
                    os.kill(pid, number)
                except OSError:
                    pass
            self._deadline = time.monotonic() + _AFTER_KILL

    def reap(self) -> None:
        exits = []
        while not self._childless:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self._childless = True
                break
            if not pid:
                break
            if pid in self._ranks:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                peak = usage.ru_maxrss * 1024
                exits.append((self._ranks.pop(pid), code, self._stopped, time.time(), peak))
                if self._stopped:
                    self._groups.append(pid)
        # A wrapper script dies of the signal at once, while the program that it started is still
        # in its handler: the grace period is for the whole group.
        self._groups = [group for group in self._groups if _signal_group(group, 0)]
        if exits:
            self._tell(("exited", exits))

    def patience(self) -> float | None:
        """Seconds until the job's remains are to be killed, or None while it runs."""
        if self._deadline is None and not (self._spawning or self._ranks or self._groups):
            self._deadline = time.monotonic() + _LINGER
        if self._childless and not self._spawning:
            return 0
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def end(self) -> bool:
        """Kill whatever is left. Returns whether the shepherd is as good as new."""
        all_dead = self._childless or kill_descendants()
        for start in self.litter:
            litter.remove_all(start)
        self.spawner.restore()
        return all_dead and self.spawner.reusable


class Shepherd:
    def __init__(self, make_spawner: Callable[[dict[str, Any]], Spawner] = Spawner) -> None:
        self._make_spawner = make_spawner
        # Holding this number keeps the descriptors that we receive clear of it.
        self._daemon = _socket.socket(fileno=orders.PMI_FD)
        os.set_inheritable(orders.PMI_FD, False)
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self._flock: Flock | None = None
        self._news: list[Message] = []
        self._started = False

    def serve(self) -> None:
        become_subreaper(b"pyrun-shepherd")
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        # A scheduler signals every process of a step. We must be the last to go.
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
            _signal.signal(getattr(_signal, name), _signal.SIG_IGN)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        poller = select.poll()
        poller.register(woken, select.POLLIN)
        poller.register(orders.PMI_FD, select.POLLIN)
        try:
            while True:
                patience = self._flock.patience() if self._flock else None
                if self._flock and patience == 0:
                    flock, self._flock = self._flock, None
                    self._tell(("empty", flock.end()))
                    continue
                events = poller.poll(_BRIEF * 1000) if self._has_just_started() else []
                if not events:
                    self._send_news()
                    events = poller.poll(None if patience is None else patience * 1000)
                for ready, _ in events:
                    if ready == woken:
                        os.read(woken, 1 << 16)
                    else:
                        self._receive()
                if self._flock:
                    self._flock.reap()
        except ConnectionError:
            pass  # The daemon is done with us, or dead.
        except Forked:  # We are a rank now: neither the job nor PMI_FD is ours to close.
            self._flock = None
            self._daemon.detach()
            raise
        finally:
            if self._flock:
                self._flock.end()

    def _receive(self) -> None:
        room = _socket.CMSG_SPACE(4 * orders.MAX_DESCRIPTORS)
        data, attached, _, _ = self._daemon.recvmsg(1 << 16, room, _socket.MSG_CMSG_CLOEXEC)
        if not data:
            raise ConnectionError
        for _, _, numbers in attached:
            self._descriptors += memoryview(numbers).cast("i")
        self._buffer += data
        for message in orders.take_messages(self._buffer):
            self._obey(*message)

    def _obey(self, order: str, *args: Any) -> None:
        # An order that crossed our "empty" on the way finds no flock.
        if order == "job":
            self._flock = Flock(self._make_spawner(args[0]), self._tell)
        elif order == "spawn":
            count = sum(len(each[-1]) for each in args[0])
            descriptors, self._descriptors = self._descriptors[:count], self._descriptors[count:]
            if self._flock:
                self._flock.spawn(args[0], args[1], descriptors)
                self._started = args[1]
            for descriptor in descriptors:
                os.close(descriptor)
        elif order == "signal" and self._flock:
            self._flock.signal(args[0])
        elif order == "stop" and self._flock:
            self._flock.stop(args[0])
        elif order == "litter" and self._flock:
            self._flock.litter += args[0]

    def _tell(self, message: Message) -> None:
        self._news.append(message)

    def _has_just_started(self) -> bool:
        """Whether the only news is that all ranks run. It is held back once, and briefly."""
        started, self._started = self._started, False
        return started and len(self._news) == 1

    def _send_news(self) -> None:
        if self._news:
            data, self._news = b"".join(map(orders.encode, self._news)), []
            self._daemon.sendall(data, _socket.MSG_NOSIGNAL)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def main() -> None:
    """Serve the daemon at the other end of PMI_FD. We are in a session of our own."""
    os.closerange(3, orders.PMI_FD)
    os.closerange(orders.PMI_FD + 1, os.sysconf("SC_OPEN_MAX"))
    os.chdir("/")
    shepherd = Shepherd()  # Never collected: that would warn of its open socket.
    shepherd.serve()
    os._exit(0)
