"""The head's answers to pyorted's tools (protocol/status.py)."""

import asyncio
import os
import signal
import time
from itertools import islice

from pyrun.orted.head.head import Head, Observer
from pyrun.orted.head.job import Job
from pyrun.orted.head.run import Run
from pyrun.orted.running import log
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol import status, tree
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.version import RELEASE

_LONGEST_TITLE = 1000
_PATIENCE = 3.0  # Seconds for a node's measurement: the tools matter most when a node hangs.


class Tools(Observer):
    def __init__(self, head: Head) -> None:
        self._head = head
        self._killers: dict[Run, list[Incoming]] = {}

    def get_status(self, _request: status.GetStatus, call: Incoming) -> None:
        head = self._head
        state = "stopping" if head.stopping.is_set() else "ready" if head.ready else "starting"
        queued = sum(job.state == "queued" for job in head.jobs.values())
        nodes = [self._node_status(name) for name in head.nodes.up]
        nodes += [status.NodeStatus(n, "lost", reason=why) for n, why in head.nodes.lost.items()]
        stderr = os.path.realpath("/proc/self/fd/2")
        call.reply(
            status.Status(
                name=head.name,
                state=state,
                resident=head.create.resident,
                host=os.uname().nodename,
                pid=os.getpid(),
                release=RELEASE,
                started=head.started,
                now=time.time(),
                running=len(head.jobs) - queued,
                queued=queued,
                nodes=nodes,
                contact_file=head.create.contact_file,
                log=stderr if log.enabled and os.path.isfile(stderr) else None,
            )
        )

    def _node_status(self, name: str) -> status.NodeStatus:
        info, offer = self._head.nodes.up[name], self._head.queue.ledger.nodes.get(name)
        if offer is None:
            return status.NodeStatus(name, "leaving", cores=info.cores, pid=info.pid)
        cpus, gpus = fold_numbers(offer.used_cpus), fold_numbers(offer.used_gpus)
        return status.NodeStatus(
            name, "up", offer.slots or 0, offer.used_slots, info.cores, info.pid, cpus, gpus
        )

    def list_jobs(self, request: status.ListJobs, call: Incoming) -> None:
        jobs, waiting = self._head.jobs, self._head.queue.waiting
        most = None if request.most_queued is None else max(request.most_queued, 0)
        launched = [number for number in jobs if number not in waiting]
        queued = list(islice(waiting, most))
        listed = [_job_status(jobs[number]) for number in (*launched, *queued)]
        call.reply(status.Jobs(time.time(), listed, len(waiting) - len(queued)))

    async def measure(self, request: status.MeasureNodes, _call: Incoming) -> status.Measurements:
        head = self._head
        names = [
            name
            for name in head.nodes.up
            if request.idle_too or not (n := head.queue.ledger.nodes.get(name)) or n.used_slots
        ]

        async def ask(name: str) -> object:
            async with asyncio.timeout(_PATIENCE):
                return await head.exchange.ask(name, status.Measure(request.ranks))

        answers = await asyncio.gather(*map(ask, names), return_exceptions=True)
        usages = [answer for answer in answers if isinstance(answer, status.NodeUsage)]
        heard = {usage.name for usage in usages}
        return status.Measurements(usages, [name for name in names if name not in heard])

    def kill(self, request: status.KillJob, call: Incoming) -> None:
        job = self._find(request.job, request.signal)
        self._killers.setdefault(job.run, []).append(call)
        job.run.interrupt(request.signal, "It was ended with `pyorted kill`.")
        self.job_changed(job)

    def send_signal(self, request: status.SignalJob, call: Incoming) -> None:
        job = self._find(request.job, request.signal)
        if job.id not in job.run.jobs:
            raise NotFoundError(
                f"Job {job.id} is still waiting, and has no ranks to signal.",
                "Leave out --signal to take it off the queue.",
            )
        if job.parent is None:
            job.run.forward(request.signal)
        else:
            self._head.send(tree.SignalRanks(job.id, job.run.machine.restarts, request.signal))
        call.reply()

    def stop(self, _request: status.StopUniverse, call: Incoming) -> None:
        log("Stopping, as a client has asked.")
        call.reply()
        self._head.stopping.set()

    def job_changed(self, job: Job) -> None:
        run = job.run
        if self._killers and run in self._killers:
            family = run.root, *run.jobs.values()
            if all(member.state == "ended" for member in family):
                for call in self._killers.pop(run):
                    call.reply()

    def _find(self, number: int, signal_number: int) -> Job:
        if not 0 < signal_number < signal.NSIG:
            raise UsageError(f"There is no signal {signal_number}.", "`kill -l` lists them.")
        if number not in self._head.jobs:
            raise NotFoundError(
                f"There is no job {number} in the universe {self._head.name}.",
                "It may have ended: `pyorted ps` lists the jobs.",
            )
        return self._head.jobs[number]


def _job_status(job: Job) -> status.JobStatus:
    counts = [app.count or 0 for app in job.spec.placement.apps]
    return status.JobStatus(
        job=job.id,
        title=job.title[:_LONGEST_TITLE],
        state=job.state,
        size=job.map.size if job.map else sum(counts) if all(counts) else None,
        hosts=job.map.names if job.map else "",
        parent=job.parent,
        restarts=job.run.machine.restarts,
        submitted=job.submitted,
        launched=None if job.state == "queued" else job.launched,
    )


def install(head: Head) -> None:
    tools = Tools(head)
    head.observers.append(tools)
    head.exchange.handle(status.GetStatus, tools.get_status)
    head.exchange.handle(status.ListJobs, tools.list_jobs)
    head.exchange.handle(status.MeasureNodes, tools.measure)
    head.exchange.handle(status.KillJob, tools.kill)
    head.exchange.handle(status.SignalJob, tools.send_signal)
    head.exchange.handle(status.StopUniverse, tools.stop)
