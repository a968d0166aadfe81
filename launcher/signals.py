"""Passing signals on to the job, from a thread, since the main one may be blocked in a write.

The same thread drives the watchdog, and so must never wait for the head.
"""

import os
import signal
import threading
import time
from collections.abc import Callable

from pyrun.client.children import start_thread
from pyrun.launcher.watchdog import TICK, Diagnosis, Watchdog
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.protocol.calls import Call
from pyrun.protocol.client import Forward, Interrupt
from pyrun.protocol.errors import LimitError
from pyrun.protocol.record import Record

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = FOR_RANKS - _ENDING | {signal.SIGCONT}
_SI_KERNEL = 0x80  # As a signal's origin: a key on the terminal, not kill().
_ECHO = 1.0  # Seconds within which a wrapper such as `timeout` repeats a SIGINT.
_SEND_WAIT = 1.0  # Seconds. A head that is stuck takes nothing more once its socket is full.


class SignalForwarder:
    def __init__(
        self,
        ticket: int,
        watchdog: Watchdog,
        send: Callable[[Record], None],
        on_stuck: Callable[[Diagnosis], None],
    ) -> None:
        self._ticket = ticket
        self._watchdog = watchdog
        self._send_blocking = send
        self._on_stuck = on_stuck
        self.ctrl_c = False  # Whether it was typed.
        self.first: int | None = None  # The signal that is ending the job.
        self._signals = _ENDING | _FORWARDED | {signal.SIGTSTP}
        self._last_sigint = -_ECHO
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
            if signal.getsignal(number) == signal.SIG_IGN:  # By nohup, or by `&` in a script.
                self._signals.remove(number)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)

    def start(self) -> None:
        """Signals that came before have been held."""
        start_thread(self._relay, "signals")

    def _relay(self) -> None:
        ticked = time.monotonic()
        while True:
            if self._watchdog.needs_ticks:
                info = signal.sigtimedwait(self._signals, TICK)
            else:
                info = signal.sigwaitinfo(self._signals)
            before, ticked = ticked, time.monotonic()
            if (diagnosis := self._watchdog.tick(ticked - before)) == "probe":
                from pyrun.protocol.status import GetStatus

                self._send(Call(1, GetStatus()), wait=0)
            elif diagnosis:
                self._on_stuck(diagnosis)
            if info and not self._is_echo(info):
                self.ctrl_c |= (info.si_signo, info.si_code) == (signal.SIGINT, _SI_KERNEL)
                self._handle(info.si_signo)

    def _send(self, message: Record, wait: float = _SEND_WAIT) -> None:
        try:
            start_thread(lambda: self._send_blocking(message), "sender").join(wait)
        except LimitError:
            self._send_blocking(message)

    def _is_echo(self, info: signal.struct_siginfo) -> bool:
        """`timeout` passes a SIGINT on to us, and again to its process group, which is ours."""
        if info.si_signo != signal.SIGINT:
            return False
        if info.si_code != _SI_KERNEL and time.monotonic() - self._last_sigint < _ECHO:
            try:
                if self.ctrl_c or os.getpgid(info.si_pid) == os.getpgrp():
                    return True
            except ProcessLookupError:
                pass
        self._last_sigint = time.monotonic()
        return False

    def _handle(self, number: int) -> None:
        if number in _FORWARDED:
            self._send(Forward(self._ticket, number))
        elif number == signal.SIGTSTP:
            self._suspend()
        elif self.first is None:
            self.first = number
            self._watchdog.interrupted(kill=False)
            self._send(Interrupt(self._ticket, number))
        elif number == signal.SIGINT:  # Only a person: Slurm sends its SIGTERM twice.
            self._watchdog.interrupted(kill=True)
            self._send(Interrupt(self._ticket, int(signal.SIGKILL)))

    def _suspend(self) -> None:
        self._send(Forward(self._ticket, int(signal.SIGTSTP)))
        signal.pthread_kill(threading.get_ident(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})  # We stop here.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        if signal.SIGCONT not in signal.sigpending():
            # The kernel does not stop a process that no shell could continue. Its sender can.
            os.kill(os.getpid(), signal.SIGSTOP)
