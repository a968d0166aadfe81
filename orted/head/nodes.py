"""The universe's nodes: feeds the membership machine, and keeps the queue in step with it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from pyrun.mappers.mapping import needs_topology
from pyrun.orted.head import membership
from pyrun.orted.head.events import EventStream, NodeChanged
from pyrun.orted.head.membership import Membership, NodeState
from pyrun.orted.head.node_names import NodeNames
from pyrun.orted.head.scheduler import Scheduler
from pyrun.orted.running import background, log
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.client import Create
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import NodeInfo, NodesLost, StartFailure
from pyrun.protocol.placement import Host, NodeOffer, Placement
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.protocol.topology import Topology

LOOPBACK = "127.0.0.1"


class Nodes:
    def __init__(
        self,
        create: Create,
        root: str,
        own_addresses: Callable[[], Iterable[str]],
        events: EventStream,
        scheduler: Scheduler,
        exchange: Exchange,
    ) -> None:
        """`root` is the daemon in the head's process, which others reach at `own_addresses`."""
        self.root = root
        self.settings = create.settings  # With the launcher, once that has been chosen.
        self.opened = False  # The daemons that were asked for have come, or have been given up on.
        self.up: dict[str, NodeInfo] = {}
        self.lost: dict[str, str] = {}  # With the reason, until they rejoin.
        self.left: dict[str, float] = {}  # When each last got SIGTERM, by the loop's clock.
        self.watchers: list[Callable[[], None]] = []  # Called after every change.
        self.unstarted: list[StartFailure] = []
        self.survey_error: PyrunError | None = None
        self.names = NodeNames(create, root, self.up, self.lost)
        # Whoever owns the tree sets this. It starts daemons on further hosts, and adds them here.
        self.start_more: Callable[[list[Host]], Awaitable[None]] | None = None
        self._grown: set[str] = set()
        self._growing = asyncio.Lock()
        self._resident = create.resident
        self._own_addresses = own_addresses
        self._events, self._scheduler, self._exchange = events, scheduler, exchange
        self._members = Membership()
        self._offers: dict[str, NodeOffer] = {}
        self._waiters: list[tuple[Callable[[], bool], Callable[[], None]]] = []

    def state(self, name: str) -> NodeState:
        return self._members.states[name]

    @property
    def any_ready(self) -> bool:
        return bool(self._scheduler.queue.ledger.nodes)

    def is_ready(self, name: str) -> bool:
        return self._members.states.get(name) is NodeState.READY

    # News from the tree.

    def open(self, nodes: Iterable[NodeInfo]) -> None:
        self.opened = True
        self.add(nodes)

    def add(self, nodes: Iterable[NodeInfo]) -> None:
        # Slurm may run several nodes on a machine, each with CPUs and GPUs of its own.
        nodes = self.names.admit(nodes, merge=self.settings.launcher != "slurm")
        for node in nodes:
            # A single job's placement has the slots already, and may have them for each app.
            limit = self.names.slots(node) if self._resident else None
            hostname = node.machine.hostname
            offer = NodeOffer(
                node.name, node.cores, node.threads, limit, hostname=hostname, quota=node.quota
            )
            self.up[node.name], self._offers[node.name] = node, offer
            self.lost.pop(node.name, None)
            self._events.emit(NodeChanged(node.name, node))
        if nodes:
            log(f"Joined: {fold(node.name for node in nodes)}.")
        self._act(self._members.joined([node.name for node in nodes]))

    def leave(self, name: str) -> None:
        if name in self.up or not self.opened:
            self.left[name] = asyncio.get_running_loop().time()
            self._act(self._members.leaving(name))

    def lose(self, news: NodesLost) -> None:
        first, *below = news.names
        cut_off = f"It was reached through {first}, which is lost."
        for name in news.names:
            if self.up.pop(name, None):
                self.lost[name] = news.reason if name == first else cut_off
                self._events.emit(NodeChanged(name, None))
        self._act(self._members.lost(first, below))

    # For jobs.

    def when(self, condition: Callable[[], bool], then: Callable[[], None]) -> None:
        """Now, or after the change of membership that makes it so. Neither may raise."""
        if condition():
            then()
        else:
            self._waiters.append((condition, then))

    async def grow(self, hosts: list[Host]) -> None:
        """Make nodes of those that are none. Daemons that are starting outlast a cancellation."""
        failure: PyrunError | None = None

        async def start() -> None:
            nonlocal failure
            known = self.up.keys() | self.lost.keys()
            self._grown.update(host.name for host in hosts if host.name not in known)
            try:
                await self.start_daemons(hosts)
            except PyrunError as error:
                failure = error

        await asyncio.shield(background(start()))
        if failure:
            raise failure
        offered, states = self._scheduler.queue.ledger.nodes, self._members.states
        aside = [host.name for host in hosts if host.name not in offered]
        self._act([membership.Offer([n for n in aside if states.get(n) is NodeState.READY])])

    async def start_daemons(self, hosts: list[Host]) -> None:
        """On those that have none."""
        async with self._growing:
            if (new := [host for host in hosts if host.name not in self.up]) and self.start_more:
                await self.start_more(new)

    def set_grown_aside(self) -> None:
        """Offer jobs none of the nodes that `grow` added, until it is asked for them again."""
        for name in self._grown:
            self._scheduler.queue.remove_node(name)

    def want_topologies(self) -> bool:
        """Returns whether some are yet to come."""
        if actions := self._members.want_topologies():
            self._act(actions)
        return self._members.surveying

    def settled(self, with_topologies: bool) -> bool:
        """Whether each node that has joined is on offer."""
        return not (self._members.surveying if with_topologies else self._members.joining)

    async def until_mappable(self, placement: Placement) -> None:
        """Return when they are settled, with their topologies if the placement needs those."""
        if wanted := needs_topology(placement):
            self.want_topologies()
        settled = asyncio.Event()
        self.when(lambda: self.settled(wanted), settled.set)
        await settled.wait()
        if wanted and self.survey_error:
            raise self.survey_error

    def are_back(self, names: list[str]) -> bool:
        return all(self._members.states.get(name) is not NodeState.EXPECTED for name in names)

    def topologies(self, job_map: JobMap) -> Record | None:
        """Those of a job's nodes, as far as they are known."""
        from pyrun.protocol.survey import Topologies

        kinds: dict[Topology, list[str]] = {}
        for host in job_map.hosts:
            if topology := self._offers[host].topology:
                kinds.setdefault(topology, []).append(host)
        return Topologies(list(kinds.items())) if kinds else None

    def shared_slots(self, job_map: JobMap) -> int:
        """The slots of a job's only node, if other jobs may have some of them; else 0."""
        node = self._scheduler.queue.ledger.nodes.get(job_map.hosts[0])
        return node.slots or 0 if node and self._resident and len(job_map.hosts) == 1 else 0

    def address_of_first(self, job_map: JobMap) -> str:
        """Where a job's ranks reach the node of its rank 0."""
        first = self.up.get(job_map.hosts[0])
        if len(job_map.hosts) == 1 or first is None:
            return LOOPBACK
        # One that knows only its loopback address is on our own host.
        addresses = first.address, *self._own_addresses()
        return next((each for each in addresses if each and not is_loopback(each)), LOOPBACK)

    # What the machine decides.

    def _act(self, actions: list[membership.Action]) -> None:
        queue = self._scheduler.queue
        for action in actions:
            match action:
                case membership.Offer(names) if names:
                    for name in names:
                        slots, node = self.names.slots(self.up[name]), self._offers[name]
                        queue.add_node(node, node.capacity if slots is None else slots)
                    queue.sort_nodes(self.names.order())  # One that rejoins gets its place back.
                case membership.Withdraw(names):
                    for name in names:
                        queue.remove_node(name)
                case membership.AskTopologies():
                    background(self._survey())
        self._scheduler.wake()
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            self.when(*waiter)
        for watcher in self.watchers:
            watcher()

    async def _survey(self) -> None:
        try:
            await self._take_topologies()
            self.survey_error = None
        except PyrunError as error:
            self.survey_error = error
        except Exception as error:
            self.survey_error = PyrunError(f"Cannot learn the nodes' topologies: {error!r}.")
            raise
        finally:
            self._act(self._members.surveyed(failed=self.survey_error is not None))

    async def _take_topologies(self) -> None:
        from pyrun.protocol.survey import Survey

        found, queue = await self._exchange.ask(self.root, Survey()), self._scheduler.queue
        for topology, names in found.kinds:
            for name in filter(self.up.__contains__, names):
                known = {"topology": topology, "gpu_aliases": found.gpu_aliases.get(name, ())}
                self._offers[name] = self._offers[name].replace(**known)
                if name in queue.ledger.nodes:
                    queue.update_node(name, **known)
