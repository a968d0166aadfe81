"""Copies a rank's connection to libpmix's private socket and back, until either end closes."""

import asyncio
import socket
from typing import cast


class _End(asyncio.Protocol):
    other: "_End"

    def __init__(self) -> None:
        self.transport: asyncio.Transport | None = None
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other.transport and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def pause_writing(self) -> None:
        if self.other.transport and not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other.transport and not self.other.transport.is_closing():
            self.other.transport.resume_reading()


async def relay(connection: socket.socket, greeting: bytes, path: str) -> None:
    """`greeting` has been read from the connection already."""
    loop = asyncio.get_running_loop()
    rank, server = _End(), _End()
    rank.other, server.other = server, rank
    try:
        # In this order nothing can arrive too early: each end waits for an answer to the greeting.
        await loop.create_unix_connection(lambda: server, path)
        await loop.connect_accepted_socket(lambda: rank, connection)
        rank.data_received(greeting)
        await asyncio.wait([rank.closed, server.closed], return_when=asyncio.FIRST_COMPLETED)
    except OSError:
        pass  # The host is gone, which is reported where that is seen.
    finally:
        for end in (rank, server):
            if end.transport:
                end.transport.close()
        if rank.transport is None:
            connection.close()
