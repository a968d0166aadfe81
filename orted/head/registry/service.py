"""The registry in a head: calls in, notices out, and its news in the universe's segment."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pyrun.orted.head.callers import ExitWatch, job_of
from pyrun.orted.head.events import Event, EventStream, JobChanged, JobInfo, JobRemoved, NodeChanged
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.registry.core import Registry
from pyrun.orted.head.registry.store import Owner
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import registry as requests
from pyrun.protocol import values
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record

_TITLE_LENGTH = 200


class RegistryService:
    def __init__(self, exchange: Exchange, jobs: Mapping[int, JobInfo]) -> None:
        self._jobs = jobs
        self._registry = Registry()
        self._subscribers: dict[int, Incoming] = {}
        self._exits = ExitWatch(exchange, jobs, self._rank_ended)

    # Calls.

    def serve(self, method: Callable[..., None], request: Record, call: Incoming) -> None:
        job_of(self._jobs, call)
        method(self, request, call, (call.job, call.rank))
        self._deliver()

    def execute(self, request: requests.Execute, call: Incoming, caller: Owner) -> None:
        try:
            commands = values.unpack(request.commands)
        except (TypeError, ValueError):
            raise ProtocolError("The registry's commands are not msgpack.") from None
        results = self._registry.execute(caller, commands)
        if call.rank is not None and self._registry.has_values(caller):
            self._exits.watch(call)
        self._deliver()  # First, so that a caller's own events are there when its call returns.
        call.reply(requests.Results(values.pack(results)))

    def subscribe(self, request: requests.Subscribe, call: Incoming, caller: Owner) -> None:
        self._keep_open(self._registry.subscribe(caller, request), call)

    def watch_trigger(self, request: requests.WatchTrigger, call: Incoming, caller: Owner) -> None:
        self._keep_open(self._registry.watch_trigger(caller, request), call)

    def acknowledge(self, request: requests.Acknowledge, call: Incoming, caller: Owner) -> None:
        self._registry.acknowledge(request.subscription, request.size)
        call.reply()

    def add_trigger(self, request: requests.AddTrigger, call: Incoming, caller: Owner) -> None:
        self._registry.add_trigger(caller, request)
        if request.lifetime == "rank":
            self._exits.watch(call)
        self._deliver()
        call.reply()

    def cancel_trigger(self, request: requests.CancelTrigger, call: Incoming, _: Owner) -> None:
        self._registry.cancel_trigger(request.segment, request.name)
        call.reply()

    def describe(self, request: requests.Describe, call: Incoming, caller: Owner) -> None:
        call.reply(self._registry.describe(request.segment))

    def _keep_open(self, subscription: int, call: Incoming) -> None:
        def unsubscribe() -> None:
            del self._subscribers[subscription]
            self._registry.unsubscribe(subscription)

        self._subscribers[subscription] = call
        call.on_cancel = unsubscribe

    def _deliver(self) -> None:
        for subscription, notices, last, error in self._registry.deliveries():
            call = self._subscribers.pop(subscription) if last else self._subscribers[subscription]
            answer = requests.Notices(subscription, notices)
            if not last:
                call.stream(answer)
            elif error is None:
                call.reply(answer)
            else:
                call.stream(answer)
                call.refuse(error)

    # What happens in the universe.

    def hear(self, event: Event) -> None:
        match event:
            case JobChanged(job):
                self._job_changed(job)
            case JobRemoved(job):
                self._publish("job", job.id, None)
            case NodeChanged(name, node):
                state: dict[str, Any] = {"name": name, "state": "lost"}
                if node:
                    state |= {"state": "up", "cores": node.cores, "threads": node.threads}
                self._publish("node", name, state)

    def _job_changed(self, job: JobInfo) -> None:
        if job.state == "ended":
            self._exits.forget(job.id)
            self._registry.job_ended(job.id)
        else:
            self._registry.job_began(job.id)
        state = {
            "id": job.id,
            "name": job.spec.title[:_TITLE_LENGTH],
            "state": job.state,
            "size": job.map.size if job.map else None,
            "nodes": job.map.names if job.map else None,
            "parent": job.parent,
        }
        self._publish("job", job.id, state)

    def _publish(self, kind: str, name: object, state: dict[str, Any] | None) -> None:
        self._registry.publish([kind, f"{kind}={name}"], state)
        self._deliver()

    def _rank_ended(self, job: int, rank: int) -> None:
        self._registry.rank_ended(job, rank)
        self._deliver()


_METHODS: dict[type[Record], Callable[..., None]] = {
    requests.Execute: RegistryService.execute,
    requests.Subscribe: RegistryService.subscribe,
    requests.WatchTrigger: RegistryService.watch_trigger,
    requests.Acknowledge: RegistryService.acknowledge,
    requests.AddTrigger: RegistryService.add_trigger,
    requests.CancelTrigger: RegistryService.cancel_trigger,
    requests.Describe: RegistryService.describe,
}


def install(exchange: Exchange, events: EventStream, nodes: Nodes) -> None:
    service = RegistryService(exchange, events.jobs)
    for name in (*nodes.up, *nodes.lost):
        service.hear(NodeChanged(name, nodes.up.get(name)))
    for job in events.jobs.values():
        service.hear(JobChanged(job))
    events.subscribe(service.hear)
    for kind, method in _METHODS.items():
        exchange.handle(kind, partial(service.serve, method))
