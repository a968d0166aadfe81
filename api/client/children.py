"""The threads and the head that a client starts, either of which the system may refuse."""

import os
import signal
import threading
from collections.abc import Callable

from pyrun.protocol.errors import LimitError


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """One that does not keep the process alive."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise cannot_start("a thread", "the system allows no more") from None
    return thread


def cannot_start(what: str, reason: str | None) -> LimitError:
    return LimitError(
        f"Cannot start {what}: {reason}.",
        "Check the limits on processes (ulimit -u, or a container's pids.max), open files and "
        "memory.",
    )


def reap_head(pid: int) -> None:
    """Wait for a head whose link we have closed. If it is stopped, it must go on to notice."""
    try:
        while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            os.kill(pid, signal.SIGCONT)
    except ChildProcessError:
        pass  # Our caller reaps all children, or has the kernel do so.
