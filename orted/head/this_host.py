"""Recognising the head's own host among those that the user named, so that it needs no ssh."""

import os
import socket

from pyrun.protocol.placement import Host


def own_host(hosts: list[Host]) -> str | None:
    """The first name that stands for this machine. With a user or a port, ssh is asked for."""
    own = os.uname().nodename
    names = {own, own.partition(".")[0], "localhost", os.environ.get("SLURMD_NODENAME")}
    for host in hosts:
        if host.user is None and host.port is None:
            # Looking up thousands of names would take long: only addresses, and names like ours.
            likely = host.name.startswith(own + ".") or not host.name.strip("0123456789.")
            if host.name in names or ((likely or ":" in host.name) and _is_ours(host.name)):
                return host.name
    return None


def _is_ours(name: str) -> bool:
    """Only an address of this machine's can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
