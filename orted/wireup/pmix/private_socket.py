"""Takes libpmix off the network.

libpmix listens on a loopback port, where any user of the machine can pose as one of our ranks, and
it has no setting for anything else. So its listening descriptor is swapped, under its feet, for a
unix socket. That has no name in any folder, for containers often share /dev/shm: the only way to it
is through our entry in /proc, by which the daemon relays the ranks' connections.
"""

import os
import socket
from collections.abc import Iterator

from pyrun.protocol.errors import PyrunError

# epoll would go on watching the socket that was swapped out; poll goes by the descriptor's number.
EVENT_SETTINGS = {"EVENT_NOEPOLL": "1"}


def replace_listeners(folder: str) -> int:
    """Call it right after PMIx_server_init, before any job is known that could be posed as.

    Returns the descriptor whose path in /proc leads to the new socket.
    """
    with socket.socket(socket.AF_UNIX) as private:
        private.bind(path := f"{folder}/socket")
        handle = os.open(path, os.O_PATH)
        os.unlink(path)
        private.listen(socket.SOMAXCONN)
        private.setblocking(False)
        listeners = [(number, each) for number, each in _network_sockets() if _listens(each)]
        if not listeners:
            raise PyrunError("It did not open a port.")
        os.dup2(private.fileno(), listeners[0][0], inheritable=False)
    # A thread that already waits for the old socket is woken by its shutdown, but goes back to
    # sleep for seconds, deaf to the new one, unless it finds a connection there.
    with socket.socket(socket.AF_UNIX) as knock:
        knock.connect(f"/proc/self/fd/{handle}")
    for _, each in [*listeners, *_network_sockets()]:  # Whoever slipped in meanwhile goes too.
        with each:
            try:
                each.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
    return handle


def _network_sockets() -> Iterator[tuple[int, socket.socket]]:
    """This process's: each one's number, and a duplicate."""
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            duplicate = socket.socket(fileno=os.dup(number))
        except OSError:
            continue
        if duplicate.family in (socket.AF_INET, socket.AF_INET6):
            yield number, duplicate
        else:
            duplicate.close()


def _listens(candidate: socket.socket) -> bool:
    return bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
