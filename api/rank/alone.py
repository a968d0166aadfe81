"""The world of one that a program gets when no launcher started it.

At its first call that needs a daemon, it starts a universe with a job of one idle rank, and takes
that rank's place. So everything works as in any job, through the same code. At exit it waits for
the jobs that it spawned, as pyrun would; if it is killed, the universe ends too.
"""

import atexit
import os
import threading

from pyrun.client.children import reap_head, start_thread
from pyrun.client.heads import start_head
from pyrun.client.request import build_app, build_job
from pyrun.client.tracker import JobTracker
from pyrun.mappers.mapping import simple_placement
from pyrun.protocol import client
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.local import RANK_SOCKET_VARIABLE
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

_TICKET = 1
_STAND_IN = ["/bin/sh", "-c", f'echo "${RANK_SOCKET_VARIABLE}"; read -r nothing; exit 0']


class _OwnUniverse:
    def __init__(self) -> None:
        spec = build_job(
            [build_app(_STAND_IN, os.environ)], simple_placement([1]), os.environ, stdin=0
        )
        self._pid = os.getpid()
        self._tracker = JobTracker(_TICKET)
        self._tracking = threading.Lock()
        self._channel, self._head = start_head()
        name = f"{self._pid}.{os.urandom(2).hex()}"
        try:
            self._channel.send(
                client.Create(name, [], UniverseSettings()), client.Submit(_TICKET, spec)
            )
            self.rank_access = self._await_stand_in()
            self._relay = start_thread(self._relay_output, "pyrun-output")
        except BaseException:
            self._dismiss()
            raise
        atexit.register(self._finish)

    def _receive(self) -> Record | None:
        message = self._channel.receive()
        with self._tracking:
            self._tracker.feed(message)
            self._send_replies()
        return message

    def _send_replies(self) -> None:
        for reply in self._tracker.take_replies():
            self._channel.send(reply)

    def _await_stand_in(self) -> str:
        access = ""
        while not (access and self._tracker.wants_input):
            match self._receive():
                case client.Printed(stream=1, data=data):
                    access = data.decode().strip()
                case client.Ready(refusal) if refusal:
                    raise refusal.error()
                case client.Finished(_, result):
                    cause = " ".join(failure.detail for failure in result.failures)
                    raise DisconnectedError(f"A world of one could not be started. {cause}")
        return access

    def _relay_output(self) -> None:
        """That of spawned jobs, and why they failed."""
        try:
            while not isinstance(message := self._receive(), client.Finished):
                if isinstance(message, client.Printed):
                    _write(message.stream, message.data)
        except DisconnectedError:
            return
        for cause in message.result.failures[:1]:
            news = f"pyrun: job {cause.job} failed with status {cause.status}. {cause.detail}"
            _write(2, f"{news.strip()}\n".encode(errors="replace"))

    def _finish(self) -> None:
        if os.getpid() == self._pid:  # Not in a forked child.
            try:
                with self._tracking:
                    self._tracker.give_input(b"")  # Which ends the stand-in.
                    self._send_replies()
                self._relay.join()
            except DisconnectedError:
                pass
            finally:
                self._dismiss()

    def _dismiss(self) -> None:
        self._channel.close()
        reap_head(self._head)


def _write(descriptor: int, data: bytes) -> None:
    try:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    except OSError:  # The program finds out for itself, when it next prints.
        pass


_universe: _OwnUniverse | None = None
_starting = threading.Lock()


def rank_access() -> str:
    """What a launcher would have put in RANK_SOCKET_VARIABLE."""
    global _universe
    with _starting:
        _universe = _universe or _OwnUniverse()
        return _universe.rank_access
