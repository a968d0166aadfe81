"""--backtrace, in the daemon: hearing from the ranks' tracers (inside/tracer.py)."""

import asyncio
import hashlib
import json
import os
import socket
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from pyrun.orted.diagnose.crash.printed import Call
from pyrun.orted.inside import orders
from pyrun.orted.system.scope import Scope
from pyrun.protocol.job import portable
from pyrun.protocol.tree import Launch

_TRACER = os.path.join(os.path.dirname(os.path.abspath(orders.__file__)), "tracer.py")
_LONGEST = 1 << 17
_CREDENTIALS_SIZE = 12  # The sender's pid, uid and gid.
_RECENT = 5.0  # Seconds in which a rank must fail, for a signal that it handled to be the cause.


class Trace(NamedTuple):
    signal: int
    calls: list[Call]  # The innermost first.
    note: str
    good_until: float


def tracer_command(launch: Launch, node: str, rank: int, path: str) -> list[str]:
    """What goes before the argv of a rank that is to run the file at `path`."""
    words = sys.executable, "-I", "-S", _TRACER, _socket_name(launch, node), str(rank), path
    return list(map(portable, words))


def _socket_name(launch: Launch, node: str) -> str:
    """Nobody else can tell it in advance, and it does not give the launch's name away."""
    owner = ascii((launch.name, launch.job, node)).encode()
    return f"pyrun/{os.geteuid()}/traces/{hashlib.blake2s(owner, digest_size=12).hexdigest()}"


class Traces:
    def __init__(self, launch: Launch, node: str, scope: Scope) -> None:
        self._size = launch.map.size
        self._by_rank: dict[int, Trace] = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0{_socket_name(launch, node)}")
        scope.add_reader(self._socket.fileno(), self._read)

    def of(self, rank: int) -> Trace | None:
        """A tracer tells before it lets the signal through, so the news is here by now."""
        self._read()
        trace = self._by_rank.get(rank)
        return trace if trace and time.monotonic() < trace.good_until else None

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _read(self) -> None:
        for _ in range(1024):  # Anybody on this host can write here, and must not hold us.
            try:
                data, attached, _, _ = self._socket.recvmsg(
                    _LONGEST, socket.CMSG_SPACE(_CREDENTIALS_SIZE)
                )
            except OSError:
                return
            if memoryview(attached[0][2]).cast("I")[1] == os.geteuid():
                with suppress(ValueError, TypeError):
                    self._take(*json.loads(data))

    def _take(
        self, rank: int, number: int, handled: bool, frames: list[tuple[str, int, str]], note: str
    ) -> None:
        calls = [Call(module, address, function=name) for module, address, name in frames]
        good_until = time.monotonic() + _RECENT if handled else float("inf")
        if 0 <= rank < self._size:
            self._by_rank[rank] = Trace(number, calls, note, good_until)
