"""Recognising the head's own host among those that the user named, so that it needs no ssh."""

import os

from pyrun.protocol.addresses import is_address, is_loopback, is_own_address
from pyrun.protocol.placement import Host


def is_this_host(host: Host) -> bool:
    """With a user or a port, ssh is asked for, wherever it leads."""
    if host.user is not None or host.port is not None:
        return False
    name, own = host.name.lower(), os.uname().nodename.lower()
    if name in (own, own.partition(".")[0]) or is_loopback(name):
        return True
    if host.name == os.environ.get("SLURMD_NODENAME"):
        return True
    # Looking up thousands of names would take long: only addresses, and names like ours.
    return (name.startswith(own + ".") or is_address(name)) and is_own_address(name)
