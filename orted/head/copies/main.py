"""The process of one copy, from its client's `Meet` on."""

import os
import signal
import socket

from pyrun.orted import running
from pyrun.orted.head.copies.copy import Copy
from pyrun.orted.head.copies.endpoint import Endpoint
from pyrun.orted.head.gate import Gate
from pyrun.orted.head.head import Head
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol import local
from pyrun.protocol.client import Submit
from pyrun.protocol.copies import Meet
from pyrun.protocol.link import Link

_signs: list[socket.socket] = []  # Open for as long as the process lives.


def new_copy(meet: Meet, submit: Submit, link: Link, shepherds: ShepherdPool) -> Copy:
    endpoint = Endpoint(meet.meeting, meet.credentials, meet.settings)
    host = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    copy = Copy(meet, submit, link, endpoint, shepherds, host, _admit_tools)
    # Only its name is of use: by it, `pyorted` can tell a user here to go to the head's host.
    _signs.append(local.listen("copy", meet.name))
    running.on_termination(lambda: copy.interrupt(signal.SIGTERM), also_sigint=False)
    return copy


def _admit_tools(head: Head) -> None:
    """On the head's host, `pyorted ps`, `stack` and `stop` work as for any other run."""

    async def stop_when_asked() -> None:
        await head.stopping.wait()
        await head.end_jobs("Its universe was stopped.")

    Acceptor(local.listen("head", head.create.name), Gate(head.create, head.add_client).receive)
    running.background(stop_when_asked())
