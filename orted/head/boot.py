"""Becoming a head: in a fork of the `pyrun` command, or as a program that the Python API starts."""

import os
import sys

from pyrun.orted import early


def become_head(descriptor: int, resident: bool = False) -> None:
    """Serve the creator at the other end of this socket. Never returns."""
    try:
        early.keep_only(descriptor)
        os.set_inheritable(descriptor, False)
        shepherd = early.prepare(resident)
        from pyrun.orted.head.main import main

        main(descriptor, shepherd)
    except KeyboardInterrupt:
        pass  # It came before we had left the terminal's session, and the client got it too.
    except BlockingIOError:  # From the fork of the first shepherd.
        os.write(2, b"pyrun: The head cannot start a process. Check the limit (ulimit -u).\n")
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
