"""The name server in a head: it serves its own universe, and any other that forwards to it."""

import asyncio
import os
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from pyrun.orted.head.callers import ExitWatch, job_of
from pyrun.orted.head.events import Event, EventStream, JobChanged, JobInfo
from pyrun.orted.head.names.table import Caller, NameTable
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import NotFoundError, UsageError, WaitTimeoutError
from pyrun.protocol.names import (
    GLOBAL,
    LOCAL,
    Forwarded,
    ListNames,
    Lookup,
    Names,
    Publish,
    Published,
    Unpublish,
    check_size,
)

if TYPE_CHECKING:
    from pyrun.orted.head.names.link import NameServerLink

Lookups = list[Coroutine[Any, Any, Published]]


class NameService:
    def __init__(self, exchange: Exchange, jobs: Mapping[int, JobInfo]) -> None:
        self._jobs = jobs
        self._table = NameTable()
        self._exits = ExitWatch(exchange, jobs, self._rank_ended)
        self._servers: dict[bytes, NameServerLink] = {}
        self._run = f"{os.urandom(4).hex()} on {os.uname().nodename}"

    # This universe's ranks and clients.

    async def publish(self, request: Publish, call: Incoming) -> None:
        check_size(request)
        scope = self._scopes([] if request.scope is None else [request.scope], call)[-1]
        if scope == LOCAL:
            self._table.publish(_caller(call), request)
        else:
            await self._forward(request, call)
        if request.lifetime == "rank":
            self._exits.watch(call)

    async def lookup(self, request: Lookup, call: Incoming) -> Published:
        scopes = self._scopes(request.scopes, call)
        for scope in scopes:
            try:
                return await self._find(scope, request.replace(timeout=0), call)
            except NotFoundError:
                continue
        if request.timeout == 0:
            raise _unknown(request.name, scopes, "Give the lookup a timeout to wait for it.")
        try:
            return await _first([self._find(scope, request, call) for scope in scopes])
        except WaitTimeoutError:
            raise WaitTimeoutError(
                f"Nobody published {request.name!r} in {_in_words(scopes)} "
                f"within {request.timeout:g} s."
            ) from None

    async def unpublish(self, request: Unpublish, call: Incoming) -> None:
        scopes = self._scopes(request.scopes, call)
        for scope in scopes:
            try:
                if scope == LOCAL:
                    self._unpublish_here(_caller(call), request)
                else:
                    await self._forward(request, call)
            except NotFoundError:
                continue
            if request.name is not None:
                return
        if request.name is not None:
            raise _unknown(request.name, scopes)

    def list_names(self, request: ListNames, call: Incoming) -> None:
        call.reply(Names(self._table.listing(_caller(call))))

    def _scopes(self, asked: list[str], call: Incoming) -> list[str]:
        job = job_of(self._jobs, call)
        offered = [LOCAL, GLOBAL] if job and job.spec.name_server is not None else [LOCAL]
        for scope in asked:
            if scope not in (LOCAL, GLOBAL):
                raise UsageError(f"There is no scope {scope!r:.80}.", "Use local or global.")
            if scope not in offered:
                raise UsageError(
                    "The global scope needs a name server, and this job has none.",
                    "Start one with `pyorted serve --names-only --contact-file FILE`, "
                    "and give pyrun --name-server FILE.",
                )
        return list(dict.fromkeys(asked)) or offered

    async def _find(self, scope: str, request: Lookup, call: Incoming) -> Published:
        if scope == LOCAL:
            return await self._find_here(_caller(call), request)
        found: Published = await self._forward(request, call)
        return found

    async def _forward(self, request: Publish | Lookup | Unpublish, call: Incoming) -> Any:
        from pyrun.orted.head.names.link import NameServerLink

        job = job_of(self._jobs, call)
        assert job and job.spec.name_server is not None
        if job.spec.name_server not in self._servers:
            self._servers[job.spec.name_server] = NameServerLink(job.spec.name_server)
        server = self._servers[job.spec.name_server]
        server.jobs.add(job.id)
        return await server.ask(Forwarded(self._run, call.job, call.rank, request))

    # This head's own table.

    async def _find_here(self, caller: Caller, request: Lookup) -> Published:
        if found := self._table.lookup(caller, request.name):
            return found
        if request.timeout == 0:
            raise _unknown(request.name, [LOCAL])
        published: asyncio.Queue[Published] = asyncio.Queue()
        self._table.wait(caller, request.name, published.put_nowait)
        try:
            async with asyncio.timeout(request.timeout):
                return await published.get()
        except TimeoutError:
            if published.empty():
                raise WaitTimeoutError(f"Nobody published {request.name!r} in time.") from None
            return published.get_nowait()  # In the last moment, and perhaps for us alone.
        finally:
            self._table.stop_waiting(request.name, published.put_nowait)

    def _unpublish_here(self, caller: Caller, request: Unpublish) -> None:
        if not self._table.unpublish(caller, request.name):
            raise _unknown(request.name, [LOCAL])

    # Other universes.

    def forwarded(self, outer: Forwarded, call: Incoming) -> Coroutine[Any, Any, Published] | None:
        caller, request = Caller(outer.run, outer.job, outer.rank), outer.request
        if isinstance(request, Lookup):
            return self._find_here(caller, request)
        if isinstance(request, Unpublish):
            self._unpublish_here(caller, request)
            call.reply()
        elif request.lifetime == "universe":
            self._table.publish(caller, request)
            call.reply()
        else:
            self._table.publish(caller, request, on_gone=call.reply)
            call.on_cancel = lambda: self._table.remove(request.name)
            call.stream(None)
        return None

    # What happens in the universe.

    def hear(self, event: Event) -> None:
        if isinstance(event, JobChanged) and (job := event.job).state == "ended":
            self._exits.forget(job.id)
            self._table.job_ended(job.id)
            for contact, server in list(self._servers.items()):
                server.release(job.id)
                server.jobs.discard(job.id)
                if not server.jobs:
                    self._servers.pop(contact).close()

    def _rank_ended(self, job: int, rank: int) -> None:
        self._table.rank_ended(job, rank)
        for server in self._servers.values():
            server.release(job, rank)


async def _first(lookups: Lookups) -> Published:
    """What the first to finish finds; of several at once, the earliest in the list."""
    tasks = list(map(asyncio.create_task, lookups))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        finished = [task for task in tasks if not task.cancel()]
    return min(finished, key=lambda task: task.exception() is not None).result()


def _caller(call: Incoming) -> Caller:
    return Caller("", call.job, call.rank)


def _in_words(scopes: list[str]) -> str:
    return f"the {' or '.join(scopes)} scope"


def _unknown(name: str | None, scopes: list[str], remedy: str = "") -> NotFoundError:
    return NotFoundError(f"The name {name!r} is not published in {_in_words(scopes)}.", remedy)


def install(exchange: Exchange, events: EventStream) -> None:
    service = NameService(exchange, events.jobs)
    events.subscribe(service.hear)
    exchange.handle(Publish, service.publish)
    exchange.handle(Lookup, service.lookup)
    exchange.handle(Unpublish, service.unpublish)
    exchange.handle(ListNames, service.list_names)
    exchange.handle(Forwarded, service.forwarded)
