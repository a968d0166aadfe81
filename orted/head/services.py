"""Which of the head's services answers the calls of each protocol module, and what it is handed."""

from collections.abc import Callable, Mapping

from pyrun.orted.head.driver import JobDriver, Runtime
from pyrun.protocol.client import Create


def install(
    module: str,
    runtime: Runtime,
    drivers: Mapping[int, JobDriver],
    create: Create,
    is_stopping: Callable[[], bool],
    stop: Callable[[], None],
) -> None:
    events, scheduler, nodes, exchange, _, _ = runtime
    match module:
        case "check":
            from pyrun.orted.head import check

            check.install(exchange, nodes, scheduler.queue, create.name)
        case "pmix":
            from pyrun.orted.head import gathers

            gathers.install(exchange, events)
        case "names":
            from pyrun.orted.head import names

            names.install(exchange, events)
        case "registry":
            from pyrun.orted.head.registry import service

            service.install(exchange, events, nodes)
        case "services":
            from pyrun.orted.head import spawning

            spawning.install(exchange, events, scheduler.queue, nodes.names, drivers)
        case "stacks":
            from pyrun.orted.head import stacks

            stacks.install(exchange, events.jobs, nodes, create.name)
        case "status":
            from pyrun.orted.head import status

            status.install(runtime, drivers, create, is_stopping, stop)
