"""The head's answers to pyorted's tools (protocol/status.py)."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from itertools import chain, islice

from pyrun.orted.head.events import Event, EventStream, JobChanged, JobInfo, no_such_job
from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.head.job.runtime import Runtime
from pyrun.orted.head.membership import NodeState
from pyrun.orted.running import log
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import status, tree
from pyrun.protocol.client import Create
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.version import RELEASE

_PATIENCE = 3.0  # Seconds for a node's measurement: the tools matter most when a node hangs.

# Takes a number, a signal, and whether that is to end it. It may give what to wait for.
SignalUnlisted = Callable[[int, int, bool], Awaitable[None] | bool]


class Tools:
    def __init__(
        self,
        runtime: Runtime,
        drivers: Mapping[int, JobDriver],
        create: Create,
        is_stopping: Callable[[], bool],
        stop: Callable[[], None],
        signal_unlisted: SignalUnlisted,
    ) -> None:
        self._jobs, self._nodes = runtime.events.jobs, runtime.nodes
        self._queue = runtime.scheduler.queue
        self._exchange, self._send = runtime.exchange, runtime.send
        self._started = runtime.events.began
        self._drivers, self._create = drivers, create
        self._is_stopping, self._stop = is_stopping, stop
        self._signal_unlisted = signal_unlisted
        self._killers: dict[int, list[Incoming]] = {}  # By submitted job.

    def get_status(self, _request: status.GetStatus, call: Incoming) -> None:
        state = "stopping" if self._is_stopping() else "ready" if self._nodes.opened else "starting"
        queued = sum(job.state == "queued" for job in self._jobs.values())
        nodes = [self._node_status(name) for name in self._nodes.up]
        nodes += [status.NodeStatus(n, "lost", reason=why) for n, why in self._nodes.lost.items()]
        stderr = os.path.realpath("/proc/self/fd/2")
        call.reply(
            status.Status(
                name=self._create.name,
                state=state,
                resident=self._create.resident,
                host=os.uname().nodename,
                pid=os.getpid(),
                release=RELEASE,
                started=self._started,
                now=time.time(),
                running=len(self._jobs) - queued,
                queued=queued,
                nodes=nodes,
                contact_file=self._create.contact_file,
                log=stderr if log.enabled and os.path.isfile(stderr) else None,
            )
        )

    def _node_status(self, name: str) -> status.NodeStatus:
        info, offer = self._nodes.up[name], self._queue.ledger.nodes.get(name)
        if self._nodes.state(name) is NodeState.LEAVING:
            return status.NodeStatus(name, "leaving", cores=info.cores, pid=info.pid)
        if offer is None:  # It has joined, and is about to be offered.
            slots = self._nodes.names.slots(info)
            slots = min(info.cores, info.quota or info.cores) if slots is None else slots
            return status.NodeStatus(name, "up", slots, 0, info.cores, info.pid)
        cpus, gpus = fold_numbers(offer.used_cpus), fold_numbers(offer.used_gpus)
        return status.NodeStatus(
            name, "up", offer.slots or 0, offer.used_slots, info.cores, info.pid, cpus, gpus
        )

    def list_jobs(self, request: status.ListJobs, call: Incoming) -> None:
        jobs, parked, waiting = self._jobs, self._queue.parked, self._queue.waiting
        most = None if request.most_queued is None else max(request.most_queued, 0)
        launched = [number for number in jobs if number not in waiting and number not in parked]
        queued = list(islice(chain(parked, waiting), most))
        listed = [_job_status(jobs[number]) for number in (*launched, *queued)]
        call.reply(status.Jobs(time.time(), listed, len(jobs) - len(listed)))

    async def measure(self, request: status.MeasureNodes, _call: Incoming) -> status.Measurements:
        names = [
            name
            for name in self._nodes.up
            if request.idle_too or not (n := self._queue.ledger.nodes.get(name)) or n.used_slots
        ]

        async def ask(name: str) -> object:
            async with asyncio.timeout(_PATIENCE):
                return await self._exchange.ask(name, status.Measure(request.ranks, request.watch))

        answers = await asyncio.gather(*map(ask, names), return_exceptions=True)
        usages = [answer for answer in answers if isinstance(answer, status.NodeUsage)]
        heard = {usage.name for usage in usages}
        return status.Measurements(usages, [name for name in names if name not in heard])

    def kill(self, request: status.KillJob, call: Incoming) -> Awaitable[None] | None:
        if found := self._unlisted(request.job, request.signal, ends=True):
            return asyncio.sleep(0) if isinstance(found, bool) else found
        root = self._find(request.job).root
        self._killers.setdefault(root, []).append(call)
        self._drivers[root].interrupt(request.signal, "It was ended with `pyorted kill`.")
        self._answer_killers(root)
        return None

    def send_signal(self, request: status.SignalJob, call: Incoming) -> None:
        if self._unlisted(request.job, request.signal, ends=False):
            call.reply()
            return
        job = self._find(request.job)
        if job.state == "queued":
            raise NotFoundError(
                f"Job {job.id} is still waiting, and has no ranks to signal.",
                "Leave out --signal to take it off the queue.",
            )
        if job.parent is None:
            self._drivers[job.id].forward(request.signal)
        else:
            self._send(tree.SignalRanks(job.id, job.attempt, request.signal))
        call.reply()

    def stop(self, _request: status.StopUniverse, call: Incoming) -> None:
        log("Stopping, as a client has asked.")
        call.reply()
        self._stop()

    def hear(self, event: Event) -> None:
        if isinstance(event, JobChanged):
            self._answer_killers(event.job.root)

    def _answer_killers(self, root: int) -> None:
        """Once no process of the job, or of any that it spawned, is left."""
        family = (job for job in self._jobs.values() if job.root == root)
        if root in self._killers and all(job.state == "ended" for job in family):
            for call in self._killers.pop(root):
                call.reply()

    def _unlisted(self, number: int, signal_number: int, ends: bool) -> Awaitable[None] | bool:
        if not 0 < signal_number < signal.NSIG:
            raise UsageError(f"There is no signal {signal_number}.", "`kill -l` lists them.")
        return self._signal_unlisted(number, signal_number, ends)

    def _find(self, number: int) -> JobInfo:
        if number not in self._jobs:
            raise no_such_job(number, self._create.name)
        return self._jobs[number]


def _job_status(job: JobInfo) -> status.JobStatus:
    counts = [app.count or 0 for app in job.spec.placement.apps]
    return status.JobStatus(
        job=job.id,
        title=job.spec.title,
        state=job.state,
        size=job.map.size if job.map else sum(counts) if all(counts) else None,
        hosts=job.map.names if job.map else "",
        parent=job.parent,
        restarts=job.attempt,
        submitted=job.submitted,
        launched=None if job.state == "queued" else job.launched,
    )


def install(exchange: Exchange, events: EventStream, tools: Tools) -> None:
    events.subscribe(tools.hear)
    exchange.handle(status.GetStatus, tools.get_status)
    exchange.handle(status.ListJobs, tools.list_jobs)
    exchange.handle(status.MeasureNodes, tools.measure)
    exchange.handle(status.KillJob, tools.kill)
    exchange.handle(status.SignalJob, tools.send_signal)
    exchange.handle(status.StopUniverse, tools.stop)
