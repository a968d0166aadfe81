"""The head's list of the universe's nodes, kept in step with the queue's.

A machine is one node, however many names it was given. Those of the head's own host are mostly
known before any daemon starts. The others show when two daemons report the same machine: the second
then gets no ranks, and only relays for the daemons below it.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from pyrun.mappers.mapping import host_names
from pyrun.orted.running import background, log
from pyrun.orted.system.this_host import is_this_host
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.membership import NodeInfo, StartFailure
from pyrun.protocol.placement import Host, NodeOffer, Placement
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.mappers.names import Directory
    from pyrun.orted.head.head import Head
    from pyrun.protocol.topology import Topology

LOOPBACK = "127.0.0.1"
_RESOLVER_TIMEOUT = 3.0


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
        self._pretend = head.create.settings.launcher == "local"
        self._aliases: dict[str, str] = {}  # Further names that were given, each with its node.
        self._by_machine: dict[str, str] = {}
        self._known: Directory | None = None
        if not self._pretend:
            own = [host.name for host in hosts if is_this_host(host)]
            self._merge(dict.fromkeys(own[1:], own[0]) if own else {})

    @property
    def hosts(self) -> list[Host]:
        """Those that the user named, less the names that are known to be another's."""
        return list(self._hosts.values())

    def add(self, nodes: Iterable[NodeInfo]) -> None:
        """They are offered to jobs in the order in which the user named them."""
        nodes = self._one_for_each_machine(nodes)
        self._known = None
        order = {name: index for index, name in enumerate(self._hosts)}

        def place(name: str) -> int:
            return order.get(name, len(order))

        nodes = sorted(nodes, key=lambda node: place(node.name))
        for node in nodes:
            stated = self._hosts[node.name].slots if node.name in self._hosts else node.slots
            # A single job's placement has the slots already, and may have them for each app.
            limit, hostname = stated if self._resident else None, node.machine.hostname
            offer = NodeOffer(node.name, node.cores, node.threads, limit, hostname=hostname)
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

    def _one_for_each_machine(self, nodes: Iterable[NodeInfo]) -> list[NodeInfo]:
        """The head's own daemon stands for its machine; elsewhere, the first that was named."""
        # Slurm may run several nodes on a machine, each with CPUs and GPUs of its own.
        if self._pretend or self._head.root.settings.launcher == "slurm":
            return list(nodes)
        order = {name: index for index, name in enumerate(self._hosts)} | {self._head.root.name: -1}
        kept: dict[str, NodeInfo] = {}
        twins = {}
        for node in sorted(nodes, key=lambda node: order.get(node.name, len(order))):
            name, machine = node.name, node.machine
            # One that joins under a --node-name has asked to be a node of its own.
            named = name in order or name in self._aliases or name == machine.hostname
            identity = machine.identity if named else ""
            first = self._by_machine.get(identity, name)
            if first != name and (first in kept or first in self.up or name in self._aliases):
                twins[name] = first
                log(f"{name} is the same machine as {first}.")
                continue
            kept[name] = node
            self._aliases.pop(name, None)
            if identity:
                self._by_machine[identity] = name
        self._merge(twins)
        return list(kept.values())

    def _merge(self, twins: dict[str, str]) -> None:
        if twins:
            from pyrun.mappers.hosts import merge_hosts

            self._aliases |= twins
            each = (host.replace(name=twins.get(host.name, host.name)) for host in self.hosts)
            self._hosts = {host.name: host for host in merge_hosts(each)}
            for name in twins:
                self.lost.pop(name, None)

    def renamed(self, placement: Placement, here: str, found: Mapping[str, str] = {}) -> Placement:
        """The request in the nodes' own names. `here` is the host that it calls localhost."""
        if not (strange := self._strange(placement)):
            return placement
        from pyrun.mappers.names import renamed

        directory, given = self._directory(), {**self._aliases, **found}
        ours = {name: given.get(name) or directory.find(name, here) for name in strange}
        return renamed(placement, lambda name: ours.get(name) or name)

    async def looked_up(self, spec: JobSpec) -> Placement:
        """As `renamed`, after asking the resolver about the names that no node knows it has."""
        from pyrun.mappers.names import MAX_LOOK_UPS

        found: dict[str, str] = {}

        async def look_up(name: str) -> None:
            try:
                async with asyncio.timeout(_RESOLVER_TIMEOUT):
                    answers = await asyncio.get_running_loop().getaddrinfo(name, 0)
            except (OSError, UnicodeError):
                return
            addresses = (str(answer[4][0]) for answer in answers)
            if node := self._directory().find_any(addresses, os.uname().nodename):
                found[name] = node

        await asyncio.gather(*map(look_up, self._unknown(spec)[:MAX_LOOK_UPS]))
        return self.renamed(spec.placement, spec.host, found)

    def resolve(
        self, spec: JobSpec, then: Callable[[Placement], None], failed: Callable[[PyrunError], None]
    ) -> None:
        """As `looked_up`, but at once unless the resolver is needed."""

        async def later() -> None:
            then(await self.looked_up(spec))

        try:
            placement = None if self._unknown(spec) else self.renamed(spec.placement, spec.host)
        except PyrunError as error:
            failed(error)
            return
        if placement:
            then(placement)
        else:
            background(later())

    def _strange(self, placement: Placement) -> list[str]:
        """The job's names for hosts that are not nodes' own."""
        names = [] if self._pretend else host_names(placement)
        return [name for name in names if name not in self.up and name not in self._hosts]

    def _unknown(self, spec: JobSpec) -> list[str]:
        names = (n for n in self._strange(spec.placement) if not is_loopback(n))
        return [name for name in names if not self._directory().find(name, spec.host)]

    def _directory(self) -> "Directory":
        if self._known is None:
            from pyrun.mappers.names import Directory

            reported = [
                (other, name)
                for name, node in self.up.items()
                for other in (node.machine.hostname, *node.machine.addresses)
            ]
            reported += self._aliases.items()
            self._known = Directory([*self._hosts, *self.up, *self.lost], reported)
        return self._known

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
                    aliases = found.gpu_aliases.get(name, ())
                    head.queue.update_node(name, topology=topology, gpu_aliases=aliases)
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
