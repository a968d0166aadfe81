"""The daemons directly below one daemon: which nodes each leads to, and whether each lives."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from pyrun.protocol.link import Link
from pyrun.protocol.record import Record

BEATS = 8  # In a heartbeat timeout.
MISSED_BEATS = 6  # And a peer is lost, which leaves time to end the job within the timeout.


class Destinations(Protocol):
    """Some of the universe's nodes, such as those of a job's map."""

    @property
    def hosts(self) -> Sequence[str]: ...
    def index_of(self, host: str, /) -> int | None: ...


class Child:
    def __init__(self, name: str, link: Link) -> None:
        self.name = name
        self.link = link
        self.send = link.send
        self.names: dict[str, None] = {}  # Its own, and those of the nodes below it.
        self.missed = 0


class Children:
    def __init__(
        self,
        on_message: Callable[[Child, Record], None],
        on_lost: Callable[[Child, str], None],
    ) -> None:
        self._on_message = on_message
        self._on_lost = on_lost
        self.all: dict[Child, None] = {}
        self.routes: dict[str, Child] = {}

    def add(self, name: str, link: Link) -> Child:
        child = Child(name, link)
        self.all[child] = None
        self.route(child, [name])
        link.on_message = partial(self._on_message, child)
        link.on_close = partial(self._lose, child)
        return child

    def route(self, child: Child, names: Iterable[str]) -> None:
        for name in names:
            child.names[name] = None
            self.routes[name] = child

    def unroute(self, child: Child, names: Iterable[str]) -> None:
        for name in list(names):
            child.names.pop(name, None)
            if self.routes.get(name) is child:
                del self.routes[name]

    def with_ranks(self, nodes: Destinations) -> list[Child]:
        """Those that lead to any of the nodes. Costs the smaller of those and the subtree."""
        if not self.routes:
            return []
        if len(nodes.hosts) < len(self.routes):
            found = (self.routes.get(host) for host in nodes.hosts)
            return [child for child in dict.fromkeys(found) if child]
        return [c for c in self.all if any(nodes.index_of(name) is not None for name in c.names)]

    def check_pulses(self, timeout: float) -> None:
        """Call once a beat. Beats are counted, not seconds: our own stall must blame nobody."""
        for child in list(self.all):
            child.missed = 0 if child.link.heard else child.missed + 1
            child.link.heard = False
            if child.missed >= MISSED_BEATS:
                silence = timeout * MISSED_BEATS / BEATS
                child.link.abort(f"Nothing was heard from it for {silence:.3g} s.")

    def drop_all(self) -> None:
        for child in self.all:
            child.link.close()
        self.all.clear()
        self.routes.clear()

    async def dismiss(self, message: Record, timeout: float) -> None:
        """Return when all have hung up, which they do once nothing is left at or below them."""
        loop = asyncio.get_running_loop()
        gone = {child: loop.create_future() for child in self.all}
        self._on_lost = lambda child, _: gone[child].set_result(None)
        for child in gone:
            child.send(message)
        if gone:
            await asyncio.wait(gone.values(), timeout=timeout)
        self.drop_all()

    def _lose(self, child: Child, reason: str) -> None:
        del self.all[child]
        self._on_lost(child, reason)
        self.unroute(child, child.names)
