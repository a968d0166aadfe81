"""A Python caller's connection to a head: any thread submits, and one of our own reads the replies.

It installs no signal handler, and waits for no child but the head that it started. A head ends
when its creator's socket closes, so no copy of that may stay open in a forked child.
"""

import itertools
import os
import socket
import threading
import weakref
from concurrent.futures import Future
from typing import Any

from pyrun.client.children import reap_head, start_thread
from pyrun.client.heads import start_head
from pyrun.launching.submission import Submission, say
from pyrun.protocol import client
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    def __init__(self, channel: Channel, head: int | None = None) -> None:
        """`head` is the pid of one that is ours to reap."""
        self.ready: Future[None] = Future()  # Of a new head: its daemons are up.
        self.gone: Future[None] = Future()  # With all its jobs, and the head if it was ours.
        for future in self.ready, self.gone:
            future.set_running_or_notify_cancel()  # No waiter may cancel them.
        self._channel = channel
        self._head = head
        self._pid = os.getpid()
        self._tickets = itertools.count(1)
        self._open: dict[int, Submission[Any]] = {}
        self._lock = threading.RLock()  # A finalizer may call `close` while its thread holds it.
        self._requesting = threading.Lock()
        self._model: JobSpec | None = None  # As the head remembers it.
        self._closing = False
        self._lost: PyrunError | None = None
        _connections.add(self)
        try:
            start_thread(self._serve, "pyrun-client")
        except PyrunError as error:
            self._end(error)
            raise

    @classmethod
    def to_new_head(cls, create: client.Create) -> "Connection":
        connection = cls(*start_head())
        connection._send_quietly(create)
        return connection

    def submit(self, submission: Submission[Any], spec: JobSpec) -> None:
        if self._pid != os.getpid():
            raise UsageError(
                "This Universe belongs to the process that this one was forked from.",
                "Use pyrun.connect(universe.name) in a child process.",
            )
        ticket = next(self._tickets)
        spec = submission.complete(spec)
        submission.attach(ticket, self._channel.send)
        with self._lock:
            if self._closing:
                raise UsageError("The Universe has been closed.", "Submit before closing it.")
            if self._lost:
                raise _copy(self._lost)
            self._open[ticket] = submission
        try:
            self._send_request(ticket, spec)
        except Exception:  # It could not be encoded, so nothing was sent.
            self._forget(ticket)
            raise
        except BaseException:  # Ctrl-C, perhaps in the middle of the frame.
            self.hang_up()
            raise
        if submission.future.cancelled():  # By `close` in another thread, before the head knew it.
            submission.future.cancel()

    def close(self, cancel: bool = False) -> None:
        """Take no more jobs, and hang up after the last has ended. See `gone`."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closing = True
            submissions = list(self._open.values())
        if not submissions:
            self.hang_up()
        elif cancel:
            for submission in reversed(submissions):  # Or the end of each would start the next.
                submission.future.cancel()

    def hang_up(self) -> None:
        """At once, which makes the head end our jobs."""
        try:
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    def _send_request(self, ticket: int, spec: JobSpec) -> None:
        if not self._requesting.acquire(blocking=False):  # A signal handler could wait for ever.
            self._send_quietly(client.Submit(ticket, spec))
            return
        try:
            model = spec.replace(apps=[], name="", ship=[])
            if model == self._model:
                self._send_quietly(client.SubmitAlike(ticket, spec.apps, spec.name, spec.ship))
            else:
                self._send_quietly(client.Submit(ticket, spec, is_model=True))
                self._model = model
        finally:
            self._requesting.release()

    def _send_quietly(self, message: Record) -> None:
        try:
            self._channel.send(message)
        except DisconnectedError:
            self.hang_up()  # The reader fails what is open, with the head's last words.

    def _forget(self, ticket: int) -> None:
        with self._lock:
            self._open.pop(ticket, None)
            last = self._closing and not self._open
        if last:
            self.hang_up()

    def _serve(self) -> None:
        try:
            while True:
                self._dispatch(self._channel.receive())
        except PyrunError as error:
            self._end(error)
        except BaseException as error:  # A done-callback's SystemExit, or a bug of ours.
            self._end(DisconnectedError(f"The connection to the head was ended by {error!r}."))
            raise

    def _dispatch(self, message: Record | None) -> None:
        if isinstance(message, client.Ready):
            if message.refusal:
                raise message.refusal.error()
            self.ready.set_result(None)
        elif isinstance(message, Notice):
            say(message.text)
        elif isinstance(message, client.TicketMessage) and message.ticket in self._open:
            submission = self._open[message.ticket]
            if isinstance(message, client.Finished):
                try:
                    submission.finish(message)
                finally:
                    self._forget(message.ticket)  # Only now, in case of a fork in between.
            else:
                submission.receive(message)

    def _end(self, error: PyrunError) -> None:
        with self._lock:
            self._lost = error
            submissions, self._open = self._open, {}
        self._channel.close()
        if self._head:
            reap_head(self._head)
        if not self.ready.done():
            self.ready.set_exception(_copy(error))
        for submission in submissions.values():
            submission.finish(_copy(error))
        self.gone.set_result(None)


def _copy(error: PyrunError) -> PyrunError:
    """An exception that is raised in several places would collect all their tracebacks."""
    return type(error)(error.message, error.remedy)


def _disown() -> None:
    for connection in list(_connections):
        connection._channel.connection.close()
        connection.gone = Future()
        connection.gone.set_result(None)
        for submission in connection._open.values():
            submission.future._disown()


os.register_at_fork(after_in_child=_disown)
