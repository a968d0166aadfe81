"""Passing signals on to the job, from a thread, since the main one may be blocked in a write.

The same thread drives the watchdog, and so must never wait for the head.
"""

import signal
import time
from collections.abc import Callable, Collection

from pyrun.client.children import start_thread
from pyrun.launcher.keyboard import SI_KERNEL, Interrupts, suspend
from pyrun.launcher.session.watchdog import TICK, Diagnosis, Watchdog
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.protocol.calls import Call
from pyrun.protocol.client import Forward, Interrupt
from pyrun.protocol.errors import LimitError
from pyrun.protocol.record import Record

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = FOR_RANKS - _ENDING | {signal.SIGCONT}
_SEND_WAIT = 1.0  # Seconds. A head that is stuck takes nothing more once its socket is full.


class SignalForwarder:
    def __init__(
        self,
        ticket: int,
        watchdog: Watchdog,
        send: Callable[[Record], None],
        on_stuck: Callable[[Diagnosis], None],
        ending: Collection[int] = (),
        relayed: bool = False,
    ) -> None:
        """`ending` are signals that end the job, besides those that always do."""
        self._forwarded = _FORWARDED.difference(ending)
        self._ticket = ticket
        self._watchdog = watchdog
        self._send_blocking = send
        self._on_stuck = on_stuck
        self.interrupts = Interrupts(relayed)
        self.first: int | None = None  # The signal that is ending the job.
        self._signals = _ENDING | _FORWARDED | {signal.SIGTSTP}
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
            if signal.getsignal(number) == signal.SIG_IGN:  # By nohup, or by `&` in a script.
                self._signals.remove(number)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)

    def start(self) -> None:
        """Signals that came before have been held."""
        start_thread(self._relay, "signals")

    def _relay(self) -> None:
        ticked, ticking = time.monotonic(), False
        while True:
            # Not sigtimedwait: if a stop outlasts its time, Python returns uninitialized memory.
            if self._watchdog.needs_ticks and not ticking:
                signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
                ticking = True
            info = signal.sigwaitinfo(self._signals)
            before, ticked = ticked, time.monotonic()
            if (diagnosis := self._watchdog.tick(ticked - before)) == "probe":
                from pyrun.protocol.status import GetStatus

                self._send(Call(1, GetStatus()), wait=0)
            elif diagnosis:
                self._on_stuck(diagnosis)
            is_tick = ticking and (info.si_signo, info.si_code) == (signal.SIGALRM, SI_KERNEL)
            if not is_tick and self.interrupts.counts(info):
                self._handle(info.si_signo)

    def _send(self, message: Record, wait: float = _SEND_WAIT) -> None:
        try:
            start_thread(lambda: self._send_blocking(message), "sender").join(wait)
        except LimitError:
            self._send_blocking(message)

    def _handle(self, number: int) -> None:
        if number in self._forwarded:
            self._send(Forward(self._ticket, number))
        elif number == signal.SIGTSTP:
            self._send(Forward(self._ticket, int(signal.SIGTSTP)))
            suspend()
        elif self.first is None:
            self.first = number
            self._watchdog.interrupted(kill=False)
            self._send(Interrupt(self._ticket, number))
        elif number == signal.SIGINT:  # Only a person: Slurm sends its SIGTERM twice.
            self._watchdog.interrupted(kill=True)
            self._send(Interrupt(self._ticket, int(signal.SIGKILL)))
