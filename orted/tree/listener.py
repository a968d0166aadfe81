"""The port at which a daemon admits others. Nothing is decoded from a peer without the key."""

import asyncio
import errno
import ipaddress
import resource
import socket
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from pyrun.orted.running import background
from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol import tls
from pyrun.protocol.addresses import is_loopback, own_addresses
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.link import Keepalive, Link, StreamLink
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

_HANDSHAKE_TIMEOUT = 30.0
_MAX_STRANGERS = 1024  # Then the oldest makes room: idle connections must not lock anybody out.


class PortsTakenError(UsageError):
    """No port that may be used is free."""


class Listener:
    def __init__(self, settings: UniverseSettings, favourite_port: int = 0) -> None:
        self._listeners: list[socket.socket] = []
        self._timeout = settings.heartbeat_timeout
        self._acceptors: list[Acceptor] = []
        self.turned_away = ""  # The address of the last peer that did not show the key.
        self._handshakes: dict[asyncio.Task[None], None] = {}
        if settings.launcher == "local" and not settings.interfaces:
            self.addresses = bound = ["127.0.0.1"]
        elif settings.interfaces:
            self.addresses = bound = _chosen_addresses(settings.interfaces)
        else:
            others = [address for _, address in own_addresses() if not is_loopback(address)]
            self.addresses = ["127.0.0.1", *others]
            bound = ["0.0.0.0", *(["::"] if any(":" in each for each in others) else [])]
        low, high = settings.port_range or (0, 0)
        ports = (
            [favourite_port]
            if favourite_port and (not low or low <= favourite_port <= high)
            else []
        )
        self.port = self._bind(bound, [*ports, *(range(low, high + 1) if low else [0] * 8)])

    def open(self, key: str, on_visitor: Callable[[Link, Record], None]) -> None:
        """`on_visitor` gets each link that has shown the key, with its first message."""
        self._context = tls.context(key, server=True)
        self._on_visitor = on_visitor
        while self._listeners:
            self._acceptors.append(Acceptor(self._listeners.pop(), self._admit))

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        while self._acceptors:
            self._acceptors.pop().close()
        for handshake in self._handshakes:
            handshake.cancel()

    def _bind(self, addresses: list[str], ports: Iterable[int]) -> int:
        for port in ports:
            try:
                for address in addresses:
                    family = socket.AF_INET6 if ":" in address else socket.AF_INET
                    listener = socket.create_server(
                        (address, port), family=family, backlog=socket.SOMAXCONN
                    )
                    self._listeners.append(listener)
                    port = listener.getsockname()[1]
                return port
            except OSError as error:
                self.close()
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise PyrunError(f"Cannot listen for daemons: {error.strerror}.") from None
        raise PortsTakenError(
            f"No port of --port-range is free on {socket.gethostname()}.",
            "Give a wider range, above 1023.",
        )

    def _admit(self, connection: socket.socket) -> None:
        room = min(_MAX_STRANGERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        if len(self._handshakes) >= room:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        handshake = background(self._greet(connection))
        self._handshakes[handshake] = None
        handshake.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _greet(self, connection: socket.socket) -> None:
        link = StreamLink("a peer")

        def greeted() -> None:
            link.watch_host(self._timeout)
            link.send(Keepalive(self._timeout))

        link.on_hello = greeted
        link.on_message = lambda first: self._on_visitor(link, first)
        address = ""
        try:
            address = connection.getpeername()[0]
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: link,
                connection,
                ssl=self._context,
                ssl_handshake_timeout=_HANDSHAKE_TIMEOUT,
            )
        except OSError:
            self.turned_away = address or self.turned_away
            connection.close()


def _chosen_addresses(wanted: list[str]) -> list[str]:
    """In the order of the user's list, whose items are interfaces, networks or addresses."""
    own = own_addresses()
    chosen = [address for item in wanted for name, address in own if _matches(item, name, address)]
    if not chosen:
        raise UsageError(
            f"{socket.gethostname()} has no address on --interface {','.join(wanted)}.",
            f"It has {', '.join(f'{name} ({address})' for name, address in own)}.",
        )
    return list(dict.fromkeys(chosen))


def _matches(item: str, name: str, address: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(item, strict=False)
    except ValueError:
        return fnmatchcase(name, item) or fnmatchcase(name.partition(":")[0], item)
