"""Bulk data over real sockets, on the daemons' loop and on asyncio's own, which clients use."""

import asyncio
import socket
import tracemalloc

import pytest
import uvloop

from pyrun.orted.tree.broadcast import broadcast
from pyrun.protocol import tls
from pyrun.protocol.link import StreamLink
from pyrun.protocol.membership import Pong
from pyrun.protocol.tree import Release
from support.waiting import DEADLINE

BULK = Release(1, 0, "fence", 0, bytes(range(256)) * (1 << 16))


class Peer(StreamLink):
    def __init__(self):
        super().__init__("the sender")
        self.got = []
        self.on_message = self.got.append

    def connection_made(self, transport):
        super().connection_made(transport)
        self.stall, self.resume = transport.pause_reading, transport.resume_reading


async def connected(key):
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    serving = {"ssl": tls.context(key, server=True)} if key else {}
    calling = {"ssl": tls.context(key, server=False), "server_hostname": ""} if key else {}
    link, peer = StreamLink("a peer"), Peer()
    await asyncio.gather(
        loop.connect_accepted_socket(lambda: link, ours, **serving),
        loop.create_connection(lambda: peer, sock=theirs, **calling),
    )
    return link, peer


@pytest.mark.parametrize("run", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_stalled_receivers_cost_no_copy_hold_up_nobody_and_get_all_in_order(run, encrypted):
    async def check():
        key = tls.make_key() if encrypted else None
        links, peers = zip(*[await connected(key) for _ in range(6)], strict=True)
        for peer in peers[1:]:
            peer.stall()
        tracemalloc.start()
        try:
            for message in Pong(1, 1), BULK, Pong(2, 2):
                broadcast(links, message)
            for link in links:
                link.close()
            await peers[0].flushed()
            assert tracemalloc.get_traced_memory()[1] < 1.5 * len(BULK.data)  # The reader's own.
        finally:
            tracemalloc.stop()
        assert [link.backlog > len(BULK.data) / 2 for link in links] == [False, *[True] * 5]
        for link, peer in zip(links[1:], peers[1:], strict=True):
            peer.resume()
            await link.drained()
            assert not link.backlog
        await asyncio.gather(*(each.flushed() for each in links + peers))
        assert all(peer.got == [Pong(1, 1), BULK, Pong(2, 2)] for peer in peers)

    run(asyncio.wait_for(check(), DEADLINE))
