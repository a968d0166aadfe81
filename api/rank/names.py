"""The name server for programs, be they ranks or clients of a head."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from pyrun.client.arguments import one_of, text
from pyrun.protocol import values as codec
from pyrun.protocol.names import (
    Form,
    Lifetime,
    ListNames,
    Lookup,
    Publish,
    Published,
    Unpublish,
    check_size,
)
from pyrun.protocol.text import decode, encode
from pyrun.rank.link import Blocking, BlockingRpc, Rpc, blocking, seconds

Scope = Literal["local", "global"]


class AsyncNames:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    async def publish(
        self,
        name: str,
        value: Any,
        *,
        scope: Scope | None = None,
        lifetime: Lifetime = "rank",
        once: bool = False,
    ) -> None:
        """Gives a name a value: by default globally if the job has a name server, else locally.

        With `once`, the first lookup takes the name away.
        """
        data, form = _stored(value)
        request = Publish(
            text("name", name),
            data,
            form,
            None if scope is None else text("scope", scope),
            one_of("lifetime", lifetime, get_args(Lifetime)),
            bool(once),
        )
        check_size(request)
        await self._rpc.ask(request)

    async def lookup(
        self, name: str, *, timeout: float | None = 0, scope: Scope | Iterable[Scope] | None = None
    ) -> Any:
        """A name's value, from the first scope that has it. Waits up to `timeout` for it."""
        request = Lookup(text("name", name), _scopes(scope), seconds(timeout))
        return value_in(await self._rpc.ask(request))

    async def unpublish(self, name: str, *, scope: Scope | Iterable[Scope] | None = None) -> None:
        """Takes a name of ours away, from the first scope that has it."""
        await self._rpc.ask(Unpublish(text("name", name), _scopes(scope)))

    async def names(self) -> list[Published]:
        """All that this universe's head holds, without taking any away. See `value_in`."""
        return list((await self._rpc.ask(ListNames())).names)


class Names(Blocking[AsyncNames]):
    def __init__(self, rpc: BlockingRpc) -> None:
        super().__init__(AsyncNames(rpc))

    publish = blocking(AsyncNames.publish)
    lookup = blocking(AsyncNames.lookup)
    unpublish = blocking(AsyncNames.unpublish)
    names = blocking(AsyncNames.names)


def value_in(published: Published) -> Any:
    if published.form == "text":
        return decode(published.value)
    return codec.unpack(published.value) if published.form == "msgpack" else published.value


def _stored(value: Any) -> tuple[bytes, Form]:
    """Text stays text, which is all that an MPI program can look up."""
    if isinstance(value, str):
        return encode(value), "text"
    return (value, "bytes") if isinstance(value, bytes) else (codec.pack(value), "msgpack")


def _scopes(scope: Scope | Iterable[Scope] | None) -> list[str]:
    if scope is None:
        return []
    several = isinstance(scope, Iterable) and not isinstance(scope, str)
    return [text("scope", each) for each in (scope if several else [scope])]
