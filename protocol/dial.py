"""Reaching a daemon on another host, which offers several addresses of which some may be dead."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress

from pyrun.protocol import tls
from pyrun.protocol.addresses import is_own_address
from pyrun.protocol.contact import Contact
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.hello import OtherProtocolError
from pyrun.protocol.link import StreamLink

_STAGGER = 0.1  # Seconds that each address has to itself before the next is tried too.


class NobodyListensError(DisconnectedError):
    """Every address answered that the port is closed: the daemon is gone, not just cut off."""


async def dial(contact: Contact, peer: str, timeout: float) -> StreamLink:
    """A link to the first address at which the holder of the key says hello."""
    context = tls.context(contact.key, server=False)
    errors: dict[str, Exception] = {}
    addresses = _worth_trying(contact.addresses)
    reached: list[StreamLink] = []

    async def attempt(address: str) -> None:
        try:
            reached.append(await connect(address, contact.port, context, peer))
        except (OSError, UnicodeError, OtherProtocolError) as error:
            errors[address] = error
        if reached and not limit.expired():
            limit.reschedule(0)  # Which ends the other attempts.

    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout) as limit, asyncio.TaskGroup() as attempts:
                for address in addresses:
                    if not reached:
                        started = attempts.create_task(attempt(address))
                        await asyncio.wait([started], timeout=_STAGGER)
        if reached and not reached[0].closed:
            return reached.pop(0)
    finally:
        for link in reached:
            link.close()
    refused = all(isinstance(errors.get(each), ConnectionRefusedError) for each in addresses)
    reasons = [f"{address} ({why_unreachable(errors.get(address))})" for address in addresses]
    raise (NobodyListensError if refused else DisconnectedError)(
        f"Cannot connect to {peer} at port {contact.port} of {', '.join(reasons)}."
    )


def _worth_trying(addresses: list[str]) -> list[str]:
    """Those that are ours too (loopback, a container bridge) lead to the peer only if all do."""
    return [each for each in addresses if not is_own_address(each)] or addresses[:1]


async def connect(address: str, port: int, context: ssl.SSLContext, peer: str) -> StreamLink:
    loop = asyncio.get_running_loop()
    link = StreamLink(peer)
    # Under TLS 1.3 a client with the wrong key still connects: only a hello proves the link.
    refusal: asyncio.Future[str | None] = loop.create_future()

    def conclude(reason: str | None = None) -> None:
        if not refusal.done():
            refusal.set_result(reason)

    link.on_hello = link.on_close = conclude
    await loop.create_connection(lambda: link, address, port, ssl=context, server_hostname="")
    try:
        if reason := await refusal:
            raise link.other_protocol or ConnectionError(reason.rstrip("."))
    except BaseException:
        link.close()
        raise
    return link


def why_unreachable(error: Exception | None) -> str:
    if error is None:
        return "no answer"
    if isinstance(error, ssl.SSLError):
        return "it does not have this universe's key"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    number = getattr(error, "errno", None)
    return (
        os.strerror(number).lower() if number and number > 0 else str(error).rstrip(".") or "closed"
    )
