"""Forking the head of a one-shot universe. The command imports this before anything else."""

import _socket
import os


def fork_head() -> tuple[int, int]:
    """The pid and the socket of a new head, whose imports overlap with ours."""
    ours, theirs = (end.detach() for end in _socket.socketpair())
    try:
        pid = os.fork()
    except OSError:
        os.close(ours)
        os.close(theirs)
        raise
    if not pid:
        from pyrun.orted.head.boot import become_head

        become_head(theirs)
    os.close(theirs)
    return pid, ours
