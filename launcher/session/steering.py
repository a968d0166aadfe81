"""Steering a job or a sweep: signals go to its head, and a head that is stuck is given up."""

import _socket
import os
import signal
import threading

from pyrun.launcher.invocation import Invocation
from pyrun.launcher.session.signals import SignalForwarder
from pyrun.launcher.session.watchdog import PATIENCE, Diagnosis, Watchdog
from pyrun.protocol.calls import Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.record import Record

TICKET = 1  # A command submits one thing.


class Steering:
    """Signals are held from its making until `submit`. Giving up closes the channel."""

    def __init__(
        self, invocation: Invocation, spec: JobSpec, channel: Channel, head: int | None
    ) -> None:
        """`head` is the pid of a head that is ours alone."""
        self._channel, self._head, self._universe = channel, head, invocation.universe
        self._exit = invocation.caller.exit if invocation.caller else os._exit
        self._submitted = threading.Event()
        self.stuck: Diagnosis | None = None  # Why we have given up.
        self.watchdog = Watchdog(spec, own_head=head is not None)
        self.signals = SignalForwarder(
            *(TICKET, self.watchdog, self._send_after_submit, self._on_stuck),
            ending=invocation.ending_signals,
            relayed=invocation.caller is not None,
        )

    def submit(self, request: Record) -> None:
        self.signals.start()
        self.send(request)
        self._submitted.set()

    def send(self, message: Record) -> None:
        try:
            self._channel.send(message)
        except DisconnectedError:
            pass  # The head's last words, if it had any, are still to be read.

    def heard(self, message: Record | None) -> None:
        if message is not None:
            self.watchdog.heard(news=not isinstance(message, Reply))

    def signal_own_head(self, number: int) -> None:
        """The shepherds of a head that is killed kill its ranks."""
        if self._head:
            try:
                os.kill(self._head, number)
            except ProcessLookupError:
                pass

    def why_stuck(self) -> PyrunError:
        if self.stuck == "node":
            return PyrunError(
                f"The job has not ended {PATIENCE:g} s after SIGKILL, and pyrun waits no longer: "
                "a node does not answer, or a rank cannot be killed.",
                "Ranks may be left there until it recovers. `pyorted ps` shows the job meanwhile.",
            )
        silent = f"There is no answer from {self._channel.peer}"
        if self._head:
            return PyrunError(
                f"{silent}, so pyrun has killed it, and with it the ranks.",
                "Look for what stopped it, or for a host that is out of memory.",
            )
        return PyrunError(
            f"{silent}. The ranks may run on until it answers again.",
            f"If it hangs, kill it with `pyorted stop --force {self._universe}`.",
        )

    def _send_after_submit(self, message: Record) -> None:
        self._submitted.wait()
        self.send(message)

    def _on_stuck(self, diagnosis: Diagnosis) -> None:
        """In the thread for signals. Hanging up wakes the main one, unless it is writing."""
        if diagnosis != "node":
            self.signal_own_head(signal.SIGKILL if diagnosis == "head" else signal.SIGCONT)
        if diagnosis == "output":
            self._exit(128 + (self.signals.first or 0))  # The head sees our link close.
        if diagnosis != "quiet" and not self.stuck:
            self.stuck = diagnosis
            self._channel.connection.shutdown(_socket.SHUT_RDWR)
