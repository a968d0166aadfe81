"""Accepting connections, alike for daemons, clients and ranks.

Whoever cannot be taken in now waits in the kernel's queue, and is served when there is room.
"""

import asyncio
import resource
import socket
from collections.abc import Callable
from weakref import WeakSet

from pyrun.orted.running import log

_PAUSE = 0.1  # Seconds between tries, while there is no room.
_rationed: WeakSet[socket.socket] = WeakSet()  # Descriptors belong to the whole process.


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        on_connection: Callable[[socket.socket], None],
        rationed: bool = True,
    ) -> None:
        """Rationed connections get half of the descriptors: jobs and imports need the others."""
        self._listener = listener
        self._on_connection = on_connection
        self._rationed = rationed
        self._loop = asyncio.get_running_loop()
        self._full = False
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        was_full, self._full = self._full, self._rationed and _ration_is_used()
        if self._full:
            if not was_full:
                log(f"Full, with {len(_rationed)} connections: more wait. Raise `ulimit -n`.")
            self._pause()
            return
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of descriptors or memory.
            self._pause()
            return
        if self._rationed:
            _rationed.add(connection)
        self._on_connection(connection)

    def _pause(self) -> None:
        """The listener stays readable, and watching it would keep the loop spinning."""
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(_PAUSE, self._watch)


def _ration_is_used() -> bool:
    ration = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    if len(_rationed) >= ration:
        _rationed.difference_update([each for each in _rationed if each.fileno() < 0])
    return len(_rationed) >= ration
