"""Recognising the head's own host among those that the user named, so that it needs no ssh."""

import os

from pyrun.protocol.addresses import is_own_address
from pyrun.protocol.placement import Host


def is_this_host(host: Host) -> bool:
    """With a user or a port, ssh is asked for, wherever it leads."""
    if host.user is not None or host.port is not None:
        return False
    name, own = host.name, os.uname().nodename
    if name in (own, own.partition(".")[0], "localhost", os.environ.get("SLURMD_NODENAME")):
        return True
    # Looking up thousands of names would take long: only addresses, and names like ours.
    likely = name.startswith(own + ".") or ":" in name or not name.strip("0123456789.")
    return likely and is_own_address(name)
