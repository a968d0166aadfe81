"""Which of the head's services answers the calls of each protocol module, and what it is handed."""

from collections.abc import Awaitable, Callable, Mapping

from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.head.job.runtime import Runtime
from pyrun.protocol.client import Create
from pyrun.protocol.services import Spawn


def install(
    module: str,
    runtime: Runtime,
    drivers: Mapping[int, JobDriver],
    create: Create,
    is_stopping: Callable[[], bool],
    stop: Callable[[], None],
    signal_unlisted: Callable[[int, int, bool], Awaitable[None] | bool],
) -> None:
    events, scheduler, nodes, exchange, *_ = runtime
    match module:
        case "check":
            from pyrun.orted.head import check

            check.install(exchange, nodes, scheduler.queue, create.name)
        case "consoles":
            from pyrun.orted.head import consoles

            consoles.install(exchange, events, create.name)
        case "pmix":
            from pyrun.orted.head import gathers

            gathers.install(exchange, events)
        case "names":
            from pyrun.orted.head.names import service as names

            names.install(exchange, events)
        case "registry":
            from pyrun.orted.head.registry import service

            service.install(exchange, events, nodes)
        case "services":
            from pyrun.orted.head import spawning

            spawner = spawning.Spawner(events, scheduler.queue, nodes, drivers, create.resident)
            exchange.handle(Spawn, spawner.spawn)
        case "stacks":
            from pyrun.orted.head import stacks

            stacks.install(exchange, events.jobs, nodes, create.name)
        case "status":
            from pyrun.orted.head import status

            tools = status.Tools(runtime, drivers, create, is_stopping, stop, signal_unlisted)
            status.install(exchange, events, tools)
