"""A job with a range of nodes, whose daemons pyrun starts itself, by ssh or srun."""

import asyncio
from collections.abc import Mapping

from pyrun.mappers.mapping import universe_hosts
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.start_failures import StartError
from pyrun.protocol.copies import History
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.membership import StartFailure
from pyrun.protocol.phrases import name_hosts
from pyrun.protocol.placement import Placement

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 60.0  # Seconds between tries to reach a lost host.
_AFTER_LEAVING = 300.0  # Seconds. A host whose daemon got SIGTERM is probably about to go down.
_REJECTIONS = ("denied", "host key", "authentication")  # Repeating such a login can earn a ban.


class NamedHosts:
    """The `Crew` of such a job."""

    patience = 600.0
    last_call = 0.0

    def __init__(self, placement: Placement, nodes: Nodes) -> None:
        self.least, self.most = placement.min_nodes or 1, placement.nnodes or 1
        self._nodes = nodes
        self._names = [host.name for host in universe_hosts(placement)] or [nodes.root]

    def present(self) -> list[str]:
        return list(filter(self._nodes.is_ready, self._names))

    def missing(self) -> str:
        gone = [name for name in self._names if not self._nodes.is_ready(name)]
        return f"pyrun keeps trying {name_hosts(gone)}." if gone else ""

    def seats(self) -> Mapping[str, int]:
        return {}

    def history(self) -> History:
        return History()

    def map_on(self, hosts: list[str]) -> None:
        return None


async def regain_hosts(nodes: Nodes, most: int) -> None:
    """Keep trying to start daemons on the hosts that have none, while the job could use them."""
    now, pause = asyncio.get_running_loop().time, _FIRST_PAUSE
    rejected = _rejecting(nodes.unstarted)
    while nodes.start_more:
        await asyncio.sleep(pause)
        resting = {name for name, when in nodes.left.items() if now() < when + _AFTER_LEAVING}
        passed_over = nodes.up.keys() | rejected | resting
        absent = [host for host in nodes.names.hosts if host.name not in passed_over]
        if not absent or len(nodes.up) >= most:
            pause = _FIRST_PAUSE
            continue
        pause = min(pause * 1.5, _LONGEST_PAUSE)
        try:
            await nodes.start_daemons(absent)
        except StartError as error:
            rejected |= _rejecting(error.failures)
        except PyrunError:
            pass  # No login was tried: the launcher is missing, or the head is stopping.


def _rejecting(failures: list[StartFailure]) -> set[str]:
    """The hosts that rejected the login."""
    logins = (each for each in failures if any(sign in each.words.lower() for sign in _REJECTIONS))
    return {host for each in logins for host in each.hosts}
