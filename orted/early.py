"""What a daemon does before its imports: become a process of its own, and fork its first shepherd.

A fork now, while the process is small, costs a tenth of starting another interpreter later, and
the shepherd gets ready on another core while the daemon imports its event loop.
"""

import _socket
import gc
import os
import resource
import sys

from pyrun.orted import snapshot
from pyrun.orted.inside.descriptors import close_all_but
from pyrun.orted.inside.orders import PMI_FD

EarlyShepherd = tuple[int, int]  # Its pid, and our end of its socket.


def keep_only(descriptor: int) -> None:
    """Leave the caller's session, and let go of its files but for stderr and this one."""
    os.setsid()
    close_all_but(descriptor)
    silence(0, 1)


def silence(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    os.close(null)


def prepare(resident: bool = False) -> EarlyShepherd:
    gc.disable()  # Imports make no garbage. `running.run` turns it on again.
    if resident:
        snapshot.take()
    ours, theirs = (end.detach() for end in _socket.socketpair())
    pid = os.fork()
    if not pid:
        try:
            os.dup2(theirs, PMI_FD)
            keep_only(PMI_FD)
            gc.enable()
            from pyrun.orted.inside.shepherd import main

            main()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    os.close(theirs)
    # Each rank costs us three descriptors. The ranks themselves get their caller's limit.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return pid, ours
