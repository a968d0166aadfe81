"""Runs in one allocation know nothing of each other, and each starts at its first node.

So that a later one can be told, a run holds a lock for its first node: a unix socket in the
abstract namespace, which goes with its process.
"""

import os
import socket
import zlib
from collections.abc import Mapping

from pyrun.mappers.gpu_lists import SCHEDULERS_JOB
from pyrun.protocol.hostlist import expand
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.phrases import name_hosts
from pyrun.protocol.placement import HostList


def claim_first_node(
    granted: HostList, job_map: JobMap, environ: Mapping[str, str]
) -> socket.socket | str | None:
    """The lock to hold, or what to tell the user."""
    idle = [host for host in expand(granted.names) if job_map.index_of(host) is None]
    if not idle:
        return None
    job = os.getuid(), *map(environ.get, SCHEDULERS_JOB)
    first, lock = job_map.hosts[0], socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(f"\0pyrun/node/{zlib.crc32(f'{job} {granted.names} {first}'.encode())}")
    except OSError:
        lock.close()
        return (
            f"Another pyrun is using {first} too, while this run leaves {name_hosts(idle)} idle. "
            "To give the runs a queue over all the nodes, first run: pyorted start NAME; "
            "export PYRUN_UNIVERSE=NAME"
        )
    return lock
