"""`pyrun.aio.init()`: as joining.py, with a connection for each event loop."""

import asyncio
import socket
from collections.abc import Mapping

from pyrun.protocol.link import StreamLink, attach
from pyrun.rank.aio_link import AsyncRpc
from pyrun.rank.joining import DAEMON, caller, connect, identity, is_alone
from pyrun.rank.me import AsyncRank

_ranks: dict[asyncio.AbstractEventLoop, AsyncRank] = {}


async def init() -> AsyncRank:
    """This process's handle on its job; every call in one event loop returns the same one.

    A process that no launcher started is a world of one.
    """
    for closed in [loop for loop in list(_ranks) if loop.is_closed()]:
        _ranks.pop(closed, None)
    loop = asyncio.get_running_loop()
    if loop not in _ranks:
        environ = identity()
        rpc = AsyncRpc(lambda: _link(environ), *caller(environ))
        if not is_alone(environ):
            await rpc.connect()
        _ranks.setdefault(loop, AsyncRank(rpc, environ))
    return _ranks[loop]


async def _link(environ: Mapping[str, str]) -> StreamLink:
    link = StreamLink(DAEMON)
    # A world of one has to start its daemon first, which takes a while.
    connection, password = (
        await asyncio.to_thread(connect, environ) if is_alone(environ) else connect(environ)
    )
    await attach(link, socket.socket(fileno=connection.detach()))
    link.send(password)
    return link
