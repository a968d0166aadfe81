"""What the client and the head both do with lists of hosts."""

from collections.abc import Iterable

from pyrun.protocol.hostlist import fold
from pyrun.protocol.placement import Host


def merge_hosts(hosts: Iterable[Host]) -> list[Host]:
    """One host for each name, in the order of first mention, with the counts added up."""
    merged: dict[str, Host] = {}
    for host in hosts:
        merged[host.name] = _add(merged[host.name], host) if host.name in merged else host
    return list(merged.values())


def _add(first: Host, second: Host) -> Host:
    stated = first.slots is not None or second.slots is not None
    total = _named_count(first) + _named_count(second)
    return Host(
        first.name,
        total if stated else None,
        first.user or second.user,
        first.port or second.port,
        first.max_slots if second.max_slots is None else second.max_slots,
        None if stated else total,
        first.binding or second.binding,
    )


def _named_count(host: Host) -> int:
    return (host.mentions or 1) if host.slots is None else host.slots


def brief(names: Iterable[str]) -> str:
    """Hosts for a message: folded, and cut short if that is still long."""
    text = fold(names) or "no host"
    return text if len(text) <= 120 else text[:117] + "..."
