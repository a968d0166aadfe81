"""The signals that must not end a process of ours: a scheduler may send any to a whole job."""

import _signal  # type: ignore[import-not-found]  # `signal` imports enum.

# A handler would turn a real fault into an endless loop.
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL}
ENDING = {_signal.SIGINT, _signal.SIGTERM, _signal.SIGKILL}  # They hold for ranks yet to start.
JOB_CONTROL = {_signal.SIGTSTP, _signal.SIGSTOP, _signal.SIGCONT}
# Those that can only be meant for the ranks. The rest tell a process of its own affairs.
FOR_RANKS = set(map(int, _signal.valid_signals())).difference(
    _FAULTS,
    JOB_CONTROL,
    (_signal.SIGKILL, _signal.SIGCHLD, _signal.SIGPIPE, _signal.SIGXFSZ),
    (_signal.SIGTTIN, _signal.SIGTTOU, _signal.SIGWINCH),
)


def survive_all() -> None:
    """With handlers that do nothing, since a child such as ssh would inherit SIG_IGN."""
    for number in FOR_RANKS:
        _signal.signal(number, lambda *_: None)
