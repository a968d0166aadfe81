"""Reaching a daemon on another host, which offers several addresses of which some may be dead."""

import asyncio
import os
import ssl

from pyrun.protocol import tls
from pyrun.protocol.addresses import is_own_address
from pyrun.protocol.contact import Contact
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.link import StreamLink

_STAGGER = 0.1  # Seconds that each address has to itself before the next is tried too.


class NobodyListensError(DisconnectedError):
    """Every address answered that the port is closed: the daemon is gone, not just cut off."""


async def dial(contact: Contact, peer: str, timeout: float) -> StreamLink:
    """A link to the first address at which the holder of the key says hello."""
    context = tls.context(contact.key, server=False)
    errors: dict[str, Exception] = {}
    addresses = _worth_trying(contact.addresses)
    untried = list(addresses)
    trying: dict[asyncio.Task[StreamLink], str] = {}
    try:
        async with asyncio.timeout(timeout):
            while untried or trying:
                if untried:
                    address = untried.pop(0)
                    attempt = _connect(address, contact.port, context, peer)
                    trying[asyncio.create_task(attempt)] = address
                done, _ = await asyncio.wait(
                    trying,
                    timeout=_STAGGER if untried else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done:
                    address = trying.pop(task)
                    try:
                        return task.result()
                    except OSError as error:
                        errors[address] = error
    except TimeoutError:
        pass
    finally:
        for task in trying:
            if not task.cancel() and not task.exception():
                task.result().close()
    refused = all(isinstance(errors.get(each), ConnectionRefusedError) for each in addresses)
    reasons = [f"{address} ({_why(errors.get(address))})" for address in addresses]
    raise (NobodyListensError if refused else DisconnectedError)(
        f"Cannot connect to {peer} at port {contact.port} of {', '.join(reasons)}."
    )


def _worth_trying(addresses: list[str]) -> list[str]:
    """Those that are ours too (loopback, a container bridge) lead to the peer only if all do."""
    return [each for each in addresses if not is_own_address(each)] or addresses[:1]


async def _connect(address: str, port: int, context: ssl.SSLContext, peer: str) -> StreamLink:
    loop = asyncio.get_running_loop()
    link = StreamLink(peer)
    # Under TLS 1.3 a client with the wrong key still connects: only a hello proves the link.
    outcome: asyncio.Queue[str | None] = asyncio.Queue()
    link.on_hello = lambda: outcome.put_nowait(None)
    link.on_close = outcome.put_nowait
    await loop.create_connection(lambda: link, address, port, ssl=context, server_hostname="")
    try:
        if reason := await outcome.get():
            raise ConnectionError(reason.rstrip("."))
    except BaseException:
        link.close()
        raise
    return link


def _why(error: Exception | None) -> str:
    if error is None:
        return "no answer"
    if isinstance(error, ssl.SSLError):
        return "it does not have this universe's key"
    number = getattr(error, "errno", None)
    return os.strerror(number).lower() if number and number > 0 else str(error) or "closed"
