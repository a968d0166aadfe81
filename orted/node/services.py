"""What a daemon shares with its local jobs, and with the services that answer calls about them."""

import os
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from pyrun.mappers.machine import cores_by_cpu, count_cpus
from pyrun.mappers.quota import cpu_quota
from pyrun.mappers.slurm_step import in_step
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree.children import Children
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol.job import portable

J = TypeVar("J")


class NodeServices(Generic[J]):
    def __init__(
        self,
        name: str,
        exchange: Exchange,
        children: Children,
        shepherds: ShepherdPool,
        window: int,
        clock: Callable[[], float],
    ) -> None:
        self.name = name
        self.exchange = exchange
        self.head_exchange: Exchange | None = None  # If the head is in this process.
        self.children = children
        self.shepherds = shepherds
        self.window = window  # Of each job's output.
        self.cores, self.threads = count_cpus()
        self.core_of, self.quota = cores_by_cpu(), cpu_quota()
        self.environ = {portable(name): portable(value) for name, value in os.environb.items()}
        self.in_step = in_step(os.environ)  # Of a Slurm job.
        self.step_variables: dict[str, str | None] = {}
        self.link_address = ""  # Our end of the link to the parent; nothing at the root.
        self.pretend = False  # All nodes of the universe are on this machine.
        self.clock_offset = 0.0  # From this host's clock to the head's.
        self.local_jobs: dict[int, J] = {}  # Each enters itself here.
        self.on_leave: list[Callable[[], Awaitable[object]]] = []  # Awaited before we exit.
        self._clock = clock

    @property
    def link_addresses(self) -> list[str]:
        """Our ends of the links to other daemons."""
        return [self.link_address, *(child.link.local_address for child in self.children.all)]

    def now(self) -> float:
        """The time on the head's clock."""
        return self._clock() + self.clock_offset
