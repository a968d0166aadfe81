"""Sockets within one host: how they are named, and that they admit only their owner.

They are abstract unix sockets. These leave no file behind after a crash and do not care how long
TMPDIR is, but have no permissions either, so both ends ask the kernel who the other one is.
That keeps other users out. Against a container with our user id, a head and its clients go on to
prove that they know the user's secret (secret.py), and a rank gives its daemon's password.
"""

import _socket
import os
import struct
from _operator import _compare_digest  # That of `hmac`, which would load OpenSSL.
from typing import TYPE_CHECKING

from pyrun.protocol.errors import AccessError, AlreadyExistsError, UsageError

if TYPE_CHECKING:
    import socket

MAX_NAME = 64
RANK_SOCKET_VARIABLE = "PYRUN_RANK_SOCKET"  # Holds a RankAccess.
_CREDENTIALS = struct.Struct("iII")


class RankAccess:
    """How ranks reach their daemon. Anybody can list the sockets' names, but not the password.

    It is in their environment, and so reaches a container that has none of the user's files.
    inside/last_words.py reads it too.
    """

    def __init__(self, text: str) -> None:
        self.node, _, rest = text.partition(".")
        self.notices, _, self.password = rest.partition(".")

    @staticmethod
    def new_text() -> str:
        return ".".join(os.urandom(size).hex() for size in (8, 8, 16))

    def admits(self, password: bytes) -> bool:
        return matches(password, self.password.encode())


def matches(given: bytes, expected: bytes) -> bool:
    """In a time that tells nothing of `expected`."""
    return _compare_digest(given, expected)


def _prefix(kind: str) -> str:
    # A rank in a container may have another number for our user. Its socket's name is random.
    return "pyrun/ranks/" if kind == "node" else f"pyrun/{os.geteuid()}/{kind}/"


def check_name(name: str) -> None:
    plain = name.isascii() and all(letter.isalnum() or letter in "._-" for letter in name)
    if not plain or not 0 < len(name) <= MAX_NAME:
        raise UsageError(
            f"{name!r} cannot name a universe.",
            f"Use 1 to {MAX_NAME} letters, digits, dots, dashes and underscores.",
        )


def listen(kind: str, name: str) -> "socket.socket":
    """A listening socket: of kind "head" for a universe's clients, or "node" for ranks."""
    import socket  # Ranks only connect, and do without it.

    check_name(name)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind("\0" + _prefix(kind) + name)
    except OSError:
        listener.close()
        raise AlreadyExistsError(
            f"A universe named {name} is already running on this host.",
            f"Use it, choose another name, or end it with `pyorted stop {name}`.",
        ) from None
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(kind: str, name: str) -> _socket.socket | None:
    """A connection to our own user's socket of that name, or None if nobody listens there."""
    check_name(name)
    connection = _socket.socket(_socket.AF_UNIX)
    connection.setblocking(True)  # With a default timeout, a full backlog would look like nobody.
    if connection.connect_ex("\0" + _prefix(kind) + name):
        connection.close()
        return None
    if not is_ours(connection):
        connection.close()
        raise AccessError(f"Another user holds the name {name}.", "Choose another name.")
    return connection


def is_ours(connection: _socket.socket) -> bool:
    """Whether the process at the other end belongs to our user."""
    return _peer(connection)[1] == os.geteuid()


def peer_pid(connection: _socket.socket) -> int:
    """The process at the other end, or 0 if it is in another pid namespace."""
    return _peer(connection)[0]


def _peer(connection: _socket.socket) -> tuple[int, ...]:
    data = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(data)


def names(kind: str) -> list[str]:
    """The names that our user listens on, on this host."""
    prefix = "@" + _prefix(kind)
    with open("/proc/net/unix", errors="replace") as table:
        paths = {line.rstrip("\n").rpartition(" ")[2] for line in table}
    return sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))
