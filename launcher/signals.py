"""Passing signals on to the job, from a thread, since the main one may be blocked in a write."""

import os
import signal
import threading
import time
from collections.abc import Callable

from pyrun.client.children import start_thread
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.protocol.client import Forward, Interrupt
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.record import Record

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = FOR_RANKS - _ENDING | {signal.SIGCONT}
_SI_KERNEL = 0x80  # As a signal's origin: a key on the terminal, not kill().
_ECHO = 1.0  # Seconds within which a wrapper such as `timeout` repeats a SIGINT.
_STALL = 1.0  # Seconds in one write, after the grace period, that make us give up the output.


class SignalForwarder:
    def __init__(self, ticket: int, grace: float, send: Callable[[Record], None]) -> None:
        self._ticket = ticket
        self._grace = grace
        self._send = send
        self.writing_since: float | None = None  # The main thread keeps this up to date.
        self.ctrl_c = False  # Whether it was typed.
        self._first: int | None = None
        self._deadline = 0.0
        self._signals = _ENDING | _FORWARDED | {signal.SIGTSTP}
        self._last_sigint = -_ECHO
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
            if signal.getsignal(number) == signal.SIG_IGN:  # By nohup, or by `&` in a script.
                self._signals.remove(number)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)

    def start(self) -> None:
        """Once the job has been submitted. Signals that came before have been held."""
        start_thread(self._relay, "signals")

    def _relay(self) -> None:
        while True:
            if self._first is None:
                info: signal.struct_siginfo | None = signal.sigwaitinfo(self._signals)
            else:
                info = signal.sigtimedwait(self._signals, _STALL / 4)
            try:
                if info and not self._is_echo(info):
                    self.ctrl_c |= (info.si_signo, info.si_code) == (signal.SIGINT, _SI_KERNEL)
                    self._handle(info.si_signo)
            except DisconnectedError:
                pass
            if self._first and self._is_stalled():
                os._exit(128 + self._first)  # The head sees our link close, and ends everything.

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
        elif self._first is None:
            self._first, self._deadline = number, time.monotonic() + self._grace
            self._send(Interrupt(self._ticket, number))
        elif number == signal.SIGINT:  # Only a person: Slurm sends its SIGTERM twice.
            self._deadline = 0
            self._send(Interrupt(self._ticket, int(signal.SIGKILL)))

    def _suspend(self) -> None:
        self._send(Forward(self._ticket, int(signal.SIGTSTP)))
        signal.pthread_kill(threading.get_ident(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})  # We stop here.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        if signal.SIGCONT not in signal.sigpending():
            # The kernel does not stop a process that no shell could continue. Its sender can.
            os.kill(os.getpid(), signal.SIGSTOP)

    def _is_stalled(self) -> bool:
        since, now = self.writing_since, time.monotonic()
        return since is not None and now > max(since, self._deadline) + _STALL
