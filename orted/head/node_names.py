"""The names of the universe's nodes. A machine is one node, however many names it was given.

Those of the head's own host are mostly known before any daemon starts. The others show when two
daemons report the same machine: the second then gets no ranks, and only relays for those below it.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from pyrun.mappers.mapping import host_names
from pyrun.orted.running import log
from pyrun.orted.system.this_host import is_this_host
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.client import Create
from pyrun.protocol.job import JobSpec
from pyrun.protocol.membership import NodeInfo
from pyrun.protocol.placement import Host, Placement

if TYPE_CHECKING:
    from pyrun.mappers.names import Directory

_RESOLVER_TIMEOUT = 3.0


class NodeNames:
    def __init__(
        self, create: Create, root: str, up: Mapping[str, NodeInfo], lost: dict[str, str]
    ) -> None:
        self._root, self._up, self._lost = root, up, lost
        self._hosts = {host.name: host for host in create.hosts}
        self._pretend = create.settings.launcher == "local"
        self._aliases: dict[str, str] = {}  # Further names that were given, each with its node.
        self._by_machine: dict[str, str] = {}
        self._known: Directory | None = None
        if not self._pretend:
            own = [host.name for host in create.hosts if is_this_host(host)]
            self._merge(dict.fromkeys(own[1:], own[0]) if own else {})

    @property
    def hosts(self) -> list[Host]:
        """Those that the user named, less the names that are known to be another's."""
        return list(self._hosts.values())

    def slots(self, node: NodeInfo) -> int | None:
        """As the user stated them, if at all."""
        return self._hosts[node.name].slots if node.name in self._hosts else node.slots

    def order(self) -> Callable[[str], int]:
        """Nodes are offered to jobs in the order in which the user named them."""
        places = {name: index for index, name in enumerate(self._hosts)}
        return lambda name: places.get(name, len(places))

    def name_more(self, hosts: Iterable[Host]) -> None:
        """They come after all the nodes that there are."""
        for name, node in self._up.items():
            self._hosts.setdefault(name, Host(name, node.slots))
        for host in hosts:
            self._hosts.setdefault(host.name, host)

    def admit(self, daemons: Iterable[NodeInfo], merge: bool) -> list[NodeInfo]:
        """Those of these daemons that are nodes, in order."""
        nodes = self._one_for_each_machine(daemons) if merge and not self._pretend else daemons
        self._known, place = None, self.order()
        return sorted(nodes, key=lambda node: place(node.name))

    def _one_for_each_machine(self, nodes: Iterable[NodeInfo]) -> list[NodeInfo]:
        """The head's own daemon stands for its machine; elsewhere, the first that was named."""
        order = {name: index for index, name in enumerate(self._hosts)} | {self._root: -1}
        kept: dict[str, NodeInfo] = {}
        twins = {}
        for node in sorted(nodes, key=lambda node: order.get(node.name, len(order))):
            name, machine = node.name, node.machine
            # One that joins under a --node-name has asked to be a node of its own.
            named = name in order or name in self._aliases or name == machine.hostname
            identity = machine.identity if named else ""
            first = self._by_machine.get(identity, name)
            if first != name and (first in kept or first in self._up or name in self._aliases):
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
                self._lost.pop(name, None)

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

        await asyncio.gather(*map(look_up, self.unknown(spec)[:MAX_LOOK_UPS]))
        return self.renamed(spec.placement, spec.host, found)

    def _strange(self, placement: Placement) -> list[str]:
        """The job's names for hosts that are not nodes' own."""
        names = [] if self._pretend else host_names(placement)
        return [name for name in names if name not in self._up and name not in self._hosts]

    def unknown(self, spec: JobSpec) -> list[str]:
        """The job's names for hosts that only the resolver could tell."""
        names = (n for n in self._strange(spec.placement) if not is_loopback(n))
        return [name for name in names if not self._directory().find(name, spec.host)]

    def _directory(self) -> "Directory":
        if self._known is None:
            from pyrun.mappers.names import Directory

            reported = [
                (other, name)
                for name, node in self._up.items()
                for other in (node.machine.hostname, *node.machine.addresses)
            ]
            reported += self._aliases.items()
            self._known = Directory([*self._hosts, *self._up, *self._lost], reported)
        return self._known
