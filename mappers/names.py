"""Hosts have several names: finding the host that one stands for, and renaming a job's hosts."""

import os
import re
import socket
from collections.abc import Callable, Iterable

from pyrun.mappers.hosts import merge_hosts
from pyrun.protocol.addresses import is_address, is_loopback, is_own_address
from pyrun.protocol.hostlist import expand, fold
from pyrun.protocol.placement import AppPlacement, HostList, Placement

MAX_LOOK_UPS = 32  # For one list of hosts. Each may take the resolver seconds.
# What sites add to a host's name for its fast network: node01-ib0.
_NETWORK = re.compile(r"[-_.](ib|ipoib|opa|hsn|roce|eth|ic)\d?(?=\.|$)", re.IGNORECASE)


class Directory:
    """Some hosts, by their own names and by `others`: pairs of another name and its host."""

    def __init__(self, hosts: Iterable[str], others: Iterable[tuple[str, str]] = ()) -> None:
        self.hosts = set(hosts)
        self._by_stem: dict[str, list[tuple[str, str]]] = {}
        for name, host in (*((host, host) for host in self.hosts), *others):
            self._by_stem.setdefault(_stem(name), []).append((name.lower(), host))
        self._looked_up: dict[str, str | None] = {}
        self._nameless: set[str] = set()

    def find(self, name: str, here: str) -> str | None:
        """The one host that has this name, with a domain more or less. `here` is localhost."""
        if name in self.hosts:
            return name
        if is_loopback(name):
            name = here
        wanted = name.lower()
        entries = self._by_stem.get(_stem(wanted), [])
        exact = {host for known, host in entries if known == wanted}
        alike = exact or {
            host
            for known, host in entries
            if known.startswith(f"{wanted}.") or wanted.startswith(f"{known}.")
        }
        return name if name in self.hosts else alike.pop() if len(alike) == 1 else None

    def find_any(self, names: Iterable[str], here: str) -> str | None:
        return next(filter(None, (self.find(name, here) for name in names)), None)

    def name_for(self, name: str, here: str) -> str:
        """For a client, which can wait for the resolver. A name that no host has is returned."""
        if found := self.find(name, here):
            return found
        if not is_address(name) and (found := self.find(_NETWORK.sub("", name, 1), here)):
            return found
        if name not in self._looked_up and len(self._looked_up) < MAX_LOOK_UPS:
            others = self._other_names(name, here)
            if not others and not all(map(is_address, self.hosts)):
                self._nameless.add(name)
            stems = [_NETWORK.sub("", each, 1) for each in others]
            self._looked_up[name] = self.find_any([*others, *stems], here)
        return self._looked_up.get(name) or name

    def is_nameless(self, address: str) -> bool:
        """Whether `name_for` found nothing to tell this address's host by."""
        looked_up = address in self._nameless or address not in self._looked_up
        return looked_up and is_address(address) and address not in self.hosts

    def _other_names(self, name: str, here: str) -> list[str]:
        own = is_loopback(name) or name in (here, os.uname().nodename)
        if own or (is_address(name) and is_own_address(name)):
            likely = (host for host in self.hosts if is_loopback(host) or is_address(host))
            return [here, *filter(is_own_address, sorted(likely))]
        try:
            if is_address(name) and not all(map(is_address, self.hosts)):
                full, aliases, _ = socket.gethostbyaddr(name)
                return [full, *aliases]
            if not is_address(name) and any(map(is_address, self.hosts)):
                return [str(found[4][0]) for found in socket.getaddrinfo(name, 0)]
        except (OSError, UnicodeError):
            pass
        return []


def _stem(name: str) -> str:
    return name.lower() if is_address(name) else name.lower().partition(".")[0]


def renamed(placement: Placement, name_for: Callable[[str], str]) -> Placement:
    """The same request under other names. Those that become one add up, as repeated names do."""

    def hosts(listed: HostList | None) -> HostList | None:
        if listed is None:
            return None
        each = (host.replace(name=name_for(host.name)) for host in listed.unfold())
        return HostList.of(merge_hosts(each), listed.origin)

    def app(old: AppPlacement) -> AppPlacement:
        sequence = old.sequence and fold(map(name_for, expand(old.sequence)))
        return AppPlacement(old.count, hosts(old.hosts), sequence)

    return placement.replace(
        apps=list(map(app, placement.apps)),
        granted=hosts(placement.granted),
        rank_entries=[entry.replace(host=name_for(entry.host)) for entry in placement.rank_entries],
    )
