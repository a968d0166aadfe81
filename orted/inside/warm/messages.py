"""The warm process's end of its socket. Messages are framed as in ../orders.py, one at a time.

To the warm process:
    ("become", settings, cpus)              for becoming.py; a Spawner's settings, with one app
    ("import", request)                     a dict: see `process.WarmProcess`
    ("fork", [(program, environment)], the ranks' distinct CPU masks)      with a socket attached
To the daemon:
    ("unstartable", what, errno)
    ("refused", cause, remedy)
    ("spoiled", left)                       no answer, but news for the case that it dies
    ("again", targets, left)                it is spoiled: give these to another, in the request
    ("nothing",)                            unasked, and there is nothing that it may import
    ("imported", a line on what is left to the ranks, the signals that the imports handle)
    ("stale", what differs)                 it is not what a fresh rank would have imported
    ("forked", pid)                         of a shepherd at that socket, a child of the daemon's
"""

from __future__ import annotations

import _socket
import marshal
import os

from ..orders import PMI_FD, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..orders import Message


class PreloadError(BaseException):
    """Its arguments are a cause and a remedy."""


def receive() -> Message:
    """The next message, with its descriptors as further items; empty if the daemon has left."""
    line = _socket.socket(fileno=PMI_FD)
    try:
        line.setblocking(True)  # An import may have called socket.setdefaulttimeout.
        size, attached, _, _ = line.recvmsg(4, _socket.CMSG_SPACE(4), _socket.MSG_WAITALL)
        body = line.recv(int.from_bytes(size, "big"), _socket.MSG_WAITALL) if size else b""
    except ConnectionError:
        return ()
    finally:
        line.detach()
    descriptors = [each for _, _, numbers in attached for each in memoryview(numbers).cast("i")]
    return (*marshal.loads(body), *descriptors) if body else ()


def tell(*message: object) -> None:
    data = encode(message)
    try:
        while data:
            data = data[os.write(PMI_FD, data) :]
    except ConnectionError:
        pass  # The next `receive` finds that out.
