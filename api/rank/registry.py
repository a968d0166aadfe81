"""The registry for programs, be they ranks or clients of a head: all that it needs is an Rpc."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import wraps
from typing import Any, Concatenate, NamedTuple, Unpack, get_args

from pyrun.client.arguments import integer, one_of, several, text
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.names import Lifetime
from pyrun.protocol.registry import (
    AddTrigger,
    CancelTrigger,
    Counter,
    Describe,
    Description,
    EventKind,
    SegmentSize,
    Subscribe,
    SubscriptionState,
    TriggerState,
    WatchTrigger,
)
from pyrun.rank.compound import Compound, Entry, Narrowing, Query, Words, words
from pyrun.rank.link import Blocking, BlockingRpc, P, Rpc, T, blocking, finish, seconds
from pyrun.rank.subscription import AsyncSubscription, Event, Firing, Subscription, event, firing


class Dump(NamedTuple):
    size: int  # Of the whole registry, in bytes as they count towards `limit`.
    limit: int
    segments: list[SegmentSize]
    triggers: list[TriggerState]
    subscriptions: list[SubscriptionState]
    entries: dict[str, list[Entry]]  # By segment.


class AsyncRegistry:
    """Entries in named segments, held by the head. docs/registry.md has the rules."""

    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    async def execute(self, compound: Compound) -> list[Any]:
        """Carries out all of a compound's commands or none, and returns their results."""
        if not isinstance(compound, Compound):
            raise UsageError(f"Only a pyrun.Compound can be executed, not {compound!r:.80}.")
        return compound._results(await self._rpc.ask(compound._request()))

    async def _one(self, compound: Compound) -> Any:
        return (await self.execute(compound))[0]

    async def put(
        self,
        segment: str,
        tokens: Words,
        values: Mapping[str, Any],
        *,
        overwrite: bool = True,
        lifetime: Lifetime = "job",
    ) -> None:
        """Sets keys of the entry that has exactly these tokens, making it if need be."""
        await self._one(
            Compound().put(segment, tokens, values, overwrite=overwrite, lifetime=lifetime)
        )

    async def increment(
        self, segment: str, tokens: Words, key: str, by: int = 1, *, lifetime: Lifetime = "job"
    ) -> int:
        """Adds to a counter, which starts from 0, and returns its new value."""
        return int(
            await self._one(Compound().increment(segment, tokens, key, by, lifetime=lifetime))
        )

    async def decrement(
        self, segment: str, tokens: Words, key: str, by: int = 1, *, lifetime: Lifetime = "job"
    ) -> int:
        """Subtracts from a counter, which starts from 0, and returns its new value."""
        return int(
            await self._one(Compound().decrement(segment, tokens, key, by, lifetime=lifetime))
        )

    async def get(
        self,
        segment: str,
        tokens: Words = (),
        *,
        limit: int | None = None,
        **narrowing: Unpack[Narrowing],
    ) -> list[Entry]:
        """The entries that match, oldest first. The arguments are those of Query."""
        return list(await self._one(Compound().get(segment, tokens, limit=limit, **narrowing)))

    async def take(
        self,
        segment: str,
        tokens: Words = (),
        *,
        limit: int | None = None,
        **narrowing: Unpack[Narrowing],
    ) -> list[Entry]:
        """Gets and deletes in one step, so that no two callers get the same."""
        return list(await self._one(Compound().take(segment, tokens, limit=limit, **narrowing)))

    async def delete(self, segment: str, tokens: Words = (), **narrowing: Unpack[Narrowing]) -> int:
        """Deletes the entries that match, or only their `keys`. Returns how many there were."""
        return int(await self._one(Compound().delete(segment, tokens, **narrowing)))

    async def delete_segment(self, segment: str) -> None:
        """Deletes a segment's entries, and cancels its triggers."""
        await self._one(Compound().delete_segment(segment))

    async def segments(self) -> list[str]:
        """The names of all segments, sorted."""
        return list(await self._one(Compound().segments()))

    async def tokens(self, segment: str) -> list[str]:
        """The tokens that are in use in a segment, sorted."""
        return list(await self._one(Compound().tokens(segment)))

    async def subscribe(
        self,
        segment: str,
        tokens: Words = (),
        *,
        any_of: Words | None = None,
        none_of: Words = (),
        keys: Words | None = None,
        kinds: EventKind | Iterable[EventKind] = ("added", "changed", "deleted"),
        existing: bool = False,
    ) -> AsyncSubscription[Event]:
        """Events from now on; with `existing`, what is there comes first, as "added"."""
        query = Query(tokens, any_of=any_of, none_of=none_of, keys=keys)
        wanted = [one_of("kind of event", kind, get_args(EventKind)) for kind in words(kinds)]
        request = Subscribe(text("segment", segment), _checked(query), wanted, bool(existing))
        return await AsyncSubscription._open(self._rpc, request, f"the segment {segment!r}", event)

    async def add_trigger(
        self,
        segment: str,
        name: str,
        counters: Counter | Iterable[Counter],
        *,
        once: bool = True,
        lifetime: Lifetime = "job",
    ) -> None:
        """It fires when each counter is within its levels, and those without any are equal."""
        watched = [counters] if isinstance(counters, Counter) else several("counters", counters)
        request = AddTrigger(
            text("segment", segment),
            text("trigger's name", name),
            list(map(_counter, watched)),
            bool(once),
            one_of("lifetime", lifetime, get_args(Lifetime)),
        )
        await self._rpc.ask(request)

    async def cancel_trigger(self, segment: str, name: str) -> None:
        """Frees the name. Those who wait for the trigger get NotFoundError."""
        await self._rpc.ask(CancelTrigger(text("segment", segment), text("trigger's name", name)))

    async def watch_trigger(
        self, segment: str, name: str, *, attach: Query | Iterable[Query] = ()
    ) -> AsyncSubscription[Firing]:
        """A trigger's firings, each with what the attached queries found at that moment."""
        attached = [attach] if isinstance(attach, Query) else several("queries to attach", attach)
        queries = list(map(_checked, attached))
        request = WatchTrigger(text("segment", segment), text("trigger's name", name), queries)
        return await AsyncSubscription._open(self._rpc, request, f"the trigger {name!r}", firing)

    async def wait_trigger(
        self,
        segment: str,
        name: str,
        *,
        attach: Query | Iterable[Query] = (),
        timeout: float | None = None,
    ) -> Firing:
        """Waits until a trigger fires, or returns at once if its condition holds."""
        timeout = seconds(timeout)
        async with await self.watch_trigger(segment, name, attach=attach) as firings:
            return await firings.receive(timeout)

    async def dump(self, segment: str | None = None, *, entries: bool = True) -> Dump:
        """Sizes, triggers, subscriptions and entries: of one segment, or of all."""
        only = None if segment is None else text("segment", segment)
        state: Description = await self._rpc.ask(Describe(only))
        contents = {size.name: await self._all_of(size.name) for size in state.segments if entries}
        return Dump(
            state.size, state.limit, state.segments, state.triggers, state.subscriptions, contents
        )

    async def _all_of(self, segment: str) -> list[Entry]:
        """However many there are: one answer would hold only so much."""
        try:
            async with await self.subscribe(segment, kinds=(), existing=True) as existing:
                return [Entry(added.tokens, added.values) async for added in existing]
        except NotFoundError:  # Its job has ended since it was listed.
            return []


def _checked(query: Query) -> list[Any]:
    """The terms of a query that travels in a record, where only plain data may stand."""
    if not isinstance(query, Query):
        raise UsageError(f"Only a pyrun.Query can be attached, not {query!r:.80}.")
    for names in query.terms[:4]:
        for name in names or ():
            text("token or key", name)
    return query.terms


def _counter(counter: Counter) -> Counter:
    if not isinstance(counter, Counter):
        raise UsageError(f"A trigger watches a list of pyrun.Counter, not {counter!r:.80}.")
    levels = counter.at_least, counter.at_most
    return Counter(
        [text("token", token) for token in words(counter.tokens)],
        text("key", counter.key),
        *(None if level is None else integer("level", level) for level in levels),
    )


def _subscribing(
    method: Callable[Concatenate[AsyncRegistry, P], Coroutine[Any, Any, AsyncSubscription[T]]],
) -> Callable[Concatenate[Blocking[AsyncRegistry], P], Subscription[T]]:
    @wraps(method)
    def call(self: Blocking[AsyncRegistry], /, *args: P.args, **named: P.kwargs) -> Subscription[T]:
        return Subscription(finish(method(self._twin, *args, **named)))

    return call


class Registry(Blocking[AsyncRegistry]):
    """Entries in named segments, held by the head. docs/registry.md has the rules."""

    def __init__(self, rpc: BlockingRpc) -> None:
        super().__init__(AsyncRegistry(rpc))

    execute = blocking(AsyncRegistry.execute)
    put = blocking(AsyncRegistry.put)
    increment = blocking(AsyncRegistry.increment)
    decrement = blocking(AsyncRegistry.decrement)
    get = blocking(AsyncRegistry.get)
    take = blocking(AsyncRegistry.take)
    delete = blocking(AsyncRegistry.delete)
    delete_segment = blocking(AsyncRegistry.delete_segment)
    segments = blocking(AsyncRegistry.segments)
    tokens = blocking(AsyncRegistry.tokens)
    subscribe = _subscribing(AsyncRegistry.subscribe)
    add_trigger = blocking(AsyncRegistry.add_trigger)
    cancel_trigger = blocking(AsyncRegistry.cancel_trigger)
    watch_trigger = _subscribing(AsyncRegistry.watch_trigger)
    wait_trigger = blocking(AsyncRegistry.wait_trigger)
    dump = blocking(AsyncRegistry.dump)
