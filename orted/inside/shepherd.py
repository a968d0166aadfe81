"""The shepherd: it owns all the processes of one job on one node, and leaves none behind.

It spawns, signals and reaps on the daemon's orders (orders.py). As a subreaper it inherits whatever
the ranks detach, which is the only sure way to tell one job's strays from another's. When the
job is over, or the daemon's socket closes, it kills them all. Then it may take another job.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select

from . import orders, signals
from .descendants import become_subreaper
from .descriptors import close_all_but
from .job_processes import JobProcesses
from .spawn import Forked, Spawner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .orders import Message

_BRIEF = 0.002  # A job that ends this soon is told of in one write, which wakes the daemon once.


class Shepherd:
    def __init__(self, make_spawner: Callable[[dict[str, Any]], Spawner] = Spawner) -> None:
        self._make_spawner = make_spawner
        # Holding this number keeps the descriptors that we receive clear of it.
        self._daemon = _socket.socket(fileno=orders.PMI_FD)
        os.set_inheritable(orders.PMI_FD, False)
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self._job: JobProcesses | None = None
        self._news: list[Message] = []
        self._started = False

    def serve(self) -> None:
        become_subreaper(b"pyrun-shepherd")
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        signals.survive_all()  # We must be the last to go.
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        poller = select.poll()
        poller.register(woken, select.POLLIN)
        poller.register(orders.PMI_FD, select.POLLIN)
        try:
            while True:
                patience = self._job.patience() if self._job else None
                if self._job and patience == 0:
                    job, self._job = self._job, None
                    self._tell(job.end())
                    continue
                events = poller.poll(_BRIEF * 1000) if self._has_just_started() else []
                if not events:
                    self._send_news()
                    events = poller.poll(None if patience is None else patience * 1000)
                for ready, _ in events:
                    if ready == woken:
                        for number in signals.FOR_RANKS.intersection(os.read(woken, 1 << 16)):
                            self._tell(("signalled", number))
                    else:
                        self._receive()
                if self._job:
                    self._job.reap()
        except ConnectionError:
            pass  # The daemon is done with us, or dead.
        except Forked:  # We are a rank now: neither the job nor PMI_FD is ours to close.
            self._job = None
            self._daemon.detach()
            raise
        finally:
            if self._job:
                self._job.end()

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
        # An order that crossed our "empty" on the way finds no job.
        if order == "job":
            self._job = JobProcesses(self._make_spawner(args[0]), args[0], self._tell)
        elif order == "spawn":
            count = sum(len(each[-1]) for each in args[0])
            descriptors, self._descriptors = self._descriptors[:count], self._descriptors[count:]
            if self._job:
                self._job.spawn(args[0], args[1], descriptors)
                self._started = args[1]
            for descriptor in descriptors:
                os.close(descriptor)
        elif order == "signal" and self._job:
            self._job.signal(args[0])
        elif order == "stop" and self._job:
            self._job.stop(*args)
        elif order == "kill" and self._job:
            self._job.kill(args[0])
        elif order == "cleanup" and self._job:
            self._job.cleanup += args[0]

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


def main() -> None:
    """Serve the daemon at the other end of PMI_FD. We are in a session of our own."""
    close_all_but(orders.PMI_FD)
    os.chdir("/")
    shepherd = Shepherd()  # Never collected: that would warn of its open socket.
    shepherd.serve()
    os._exit(0)
