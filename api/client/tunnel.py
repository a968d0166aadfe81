"""A blocking channel to a head on another host.

One TLS connection cannot be read and written by two threads, so a thread of its own holds it, and
passes records to and from a plain socket.
"""

import asyncio
import socket
from concurrent.futures import Future

from pyrun.client.children import start_thread
from pyrun.protocol.channel import Channel
from pyrun.protocol.contact import Contact, read_contact
from pyrun.protocol.dial import dial
from pyrun.protocol.link import StreamLink, attach

_CONNECT_TIMEOUT = 15.0


def open_tunnel(contact_file: str) -> Channel:
    contact = read_contact(contact_file)
    peer = f"the head of {contact.universe}"
    opened: Future[socket.socket] = Future()
    start_thread(lambda: asyncio.run(_relay(contact, peer, opened)), "pyrun-tunnel")
    return Channel(opened.result(), peer)


async def _relay(contact: Contact, peer: str, opened: "Future[socket.socket]") -> None:
    try:
        far = await dial(contact, peer, _CONNECT_TIMEOUT)
    except Exception as error:
        opened.set_exception(error)
        return
    near, over = StreamLink("the client"), asyncio.Event()
    near.on_message, far.on_message = far.send, near.send
    near.on_close = far.on_close = lambda _: over.set()
    ours, theirs = socket.socketpair()
    await attach(near, ours)
    opened.set_result(theirs)
    await over.wait()
    near.close()
    far.close()
    await asyncio.gather(near.flushed(), far.flushed())
