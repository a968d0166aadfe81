"""The head's list of the universe's nodes, kept in step with the queue's."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pyrun.orted.running import background, log
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import NodeInfo, StartFailure
from pyrun.protocol.placement import Host, NodeOffer
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.orted.head.head import Head
    from pyrun.protocol.topology import Topology

LOOPBACK = "127.0.0.1"


class Nodes:
    def __init__(self, head: "Head", hosts: list[Host], resident: bool) -> None:
        self._head = head
        self._hosts = {host.name: host for host in hosts}
        self._resident = resident
        self.up: dict[str, NodeInfo] = {}
        self.lost: dict[str, str] = {}  # With the reason, until they rejoin.
        self.unstarted: list[StartFailure] = []
        self.unsurveyed: set[str] = set()
        self._surveyed = False

    def add(self, nodes: Iterable[NodeInfo]) -> None:
        """They are offered to jobs in the order in which the user named them."""
        order = {name: index for index, name in enumerate(self._hosts)}

        def place(name: str) -> int:
            return order.get(name, len(order))

        nodes = sorted(nodes, key=lambda node: place(node.name))
        for node in nodes:
            stated = self._hosts[node.name].slots if node.name in self._hosts else node.slots
            # A single job's placement has the slots already, and may have them for each app.
            offer = NodeOffer(
                node.name, node.cores, node.threads, stated if self._resident else None
            )
            self._head.queue.add_node(offer, node.cores if stated is None else stated)
            self.up[node.name] = node
            self.unsurveyed.add(node.name)
            self.lost.pop(node.name, None)
            for observer in self._head.observers:
                observer.node_changed(node.name)
        if len(self.up) > len(nodes):  # One that rejoins gets its place back.
            self._head.queue.sort_nodes(place)
        if nodes:
            log(f"Joined: {fold(node.name for node in nodes)}.")
        if self._surveyed:  # A waiting job may need it.
            self.survey(self._head.advance, lambda error: log(str(error)))
        else:
            self._head.advance()

    def remove(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if self.up.pop(name, None):
                self._head.queue.remove_node(name)
                self.unsurveyed.discard(name)
                self.lost[name] = reason
                for observer in self._head.observers:
                    observer.node_changed(name)

    def drain(self, names: Iterable[str]) -> None:
        """Their daemons are about to leave: no further job goes there."""
        for name in names:
            self._head.queue.remove_node(name)

    def survey(self, then: Callable[[], None], failed: Callable[[PyrunError], None]) -> None:
        from pyrun.protocol.survey import Survey

        async def ask() -> None:
            head = self._head
            try:
                found = await head.exchange.ask(head.root.name, Survey())
            except PyrunError as error:
                failed(error)
                return
            for topology, names in found.kinds:
                for name in self.unsurveyed.intersection(names, head.queue.ledger.nodes):
                    head.queue.update_node(name, topology=topology)
                self.unsurveyed.difference_update(names)
            then()

        self._surveyed = True
        background(ask())

    def topologies(self, job_map: JobMap) -> Record | None:
        """Those of a job's nodes, as far as they are known."""
        from pyrun.protocol.survey import Topologies

        kinds: dict[Topology, list[str]] = {}
        for host in job_map.hosts:
            if topology := self._head.queue.ledger.nodes[host].topology:
                kinds.setdefault(topology, []).append(host)
        return Topologies(list(kinds.items())) if kinds else None

    def address_of_first(self, job_map: JobMap) -> str:
        """Where a job's ranks reach the node of its rank 0."""
        first = self.up.get(job_map.hosts[0])
        if len(job_map.hosts) == 1 or first is None:
            return LOOPBACK
        # One that knows only its loopback address is on our own host.
        ours = (child.link.local_address for child in self._head.root.children.all)
        known = (each for each in (first.address, *ours) if each and not is_loopback(each))
        return next(known, LOOPBACK)
