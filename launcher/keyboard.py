"""The user's keyboard: who may read it, and what Ctrl-C and Ctrl-Z do.

A run that takes the short way loads this, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]  # `signal` imports enum.
import _thread
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from signal import struct_siginfo

SI_KERNEL = 0x80  # As a signal's origin: a key on the terminal or a timer, not kill().
_ECHO = 1.0  # Seconds within which a wrapper such as `timeout` repeats a SIGINT.
_DEV_TTY = os.makedev(5, 0)

KEYBOARD = _thread.allocate_lock()  # Whoever holds it gets what is typed: a debugger may.


class Interrupts:
    """For a thread that takes signals with sigwaitinfo."""

    def __init__(self, relayed: bool = False) -> None:
        """`relayed` is for a deputy, to which its command passes signals on."""
        self.ctrl_c = False  # Whether it was typed.
        self._relayed = relayed
        self._last, self._sender = -_ECHO, 0

    def counts(self, info: "struct_siginfo") -> bool:
        """`timeout` passes a SIGINT on to us, and again to its process group, which is ours."""
        if info.si_signo != _signal.SIGINT:
            return True
        if info.si_code != SI_KERNEL and time.monotonic() - self._last < _ECHO:
            if self._relayed and info.si_pid != self._sender:  # `pkill` has found us both.
                return False
            try:
                if self.ctrl_c or os.getpgid(info.si_pid) == os.getpgrp():
                    return False
            except ProcessLookupError:
                pass
        self._last, self._sender = time.monotonic(), info.si_pid
        self.ctrl_c |= info.si_code == SI_KERNEL
        return True

    def exit_status(self, status: int) -> int:
        """Minus SIGINT after Ctrl-C: a shell takes an exit to mean "handled", and loops on."""
        return -_signal.SIGINT if self.ctrl_c and status == 128 + _signal.SIGINT else status


def suspend() -> None:
    """Stop this process as SIGTSTP would have, unless it has been continued meanwhile."""
    if _signal.SIGCONT in _signal.sigpending():
        return
    _signal.pthread_kill(_thread.get_ident(), _signal.SIGTSTP)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGTSTP})  # We stop here.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, {_signal.SIGTSTP})
    if _signal.SIGCONT not in _signal.sigpending():
        # The kernel does not stop a process that no shell could continue. Its sender can.
        os.kill(os.getpid(), _signal.SIGSTOP)


def in_background(pid: int, descriptor: int) -> bool:
    from pyrun.orted.inside.descendants import stat_of

    if not (fields := stat_of(pid)):
        return True
    group, _, terminal, foreground = map(int, fields[2:6])
    is_its_own = terminal and os.fstat(descriptor).st_rdev in (terminal, _DEV_TTY)
    return bool(is_its_own) and foreground not in (group, -1)
