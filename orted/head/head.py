"""The head of one universe: it joins up its clients, its queue, its services and its tree."""

import asyncio
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable

from pyrun.orted.head.clients import Client
from pyrun.orted.head.job import Job, JobState
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.queue import Queue
from pyrun.orted.head.run import Run
from pyrun.orted.node.daemon import LAST_WORDS, Daemon
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol import client, membership, tree
from pyrun.protocol.calls import HEAD, Routed
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import MemoryLink
from pyrun.protocol.record import Record
from pyrun.protocol.services import ReleasePort

# The module that serves the calls of each protocol module. Its `install(head)` is called at the
# first of them, so that a launch pays only for what it uses.
SERVICES = {
    "check": "pyrun.orted.head.check",
    "pmix": "pyrun.orted.head.gathers",
    "names": "pyrun.orted.head.names",
    "registry": "pyrun.orted.head.registry.service",
    "services": "pyrun.orted.head.spawning",
    "stacks": "pyrun.orted.head.stacks",
    "status": "pyrun.orted.head.status",
}
_JOBS_IN_A_FAMILY = 1 << 15  # Open MPI keeps 16 bits for the number in a job's name.


class Observer:
    """What a service may want to hear of, once it is in `Head.observers`."""

    def job_changed(self, job: Job) -> None:
        """The job is new, or has a new state. After "ended" a restart makes it "queued" again."""

    def job_removed(self, job: Job) -> None:
        """It is over for good, and no longer in `Head.jobs`."""

    def node_changed(self, name: str) -> None:
        """It has come into `Head.nodes.up`, or gone from there to `Head.nodes.lost`."""


class Head:
    def __init__(self, create: client.Create, root: Daemon) -> None:
        self.name = create.name
        self.create = create
        self.root = root  # The node daemon in this process.
        self.queue = Queue()
        self.nodes = Nodes(self, create.hosts, create.resident)
        self.jobs: dict[int, Job] = {}
        self.clients: set[Client] = set()
        self.observers: list[Observer] = []
        self.started = time.time()
        self.ready = False
        self.notice = ""  # For its creator.
        self.stopping = asyncio.Event()
        # While the daemons start, whoever starts them hears what they say.
        self.on_start_news: Callable[[Record], None] | None = None
        self._numbers = itertools.count(1)
        self._launches = itertools.count()
        self._family = os.urandom(16).hex()  # Not to be guessed: PMIx admits ranks by it.
        self._services: set[str] = set()
        self._advancing = False
        self._idle = asyncio.Event()

        self._tree, link = MemoryLink.pair()
        self._tree.on_message = self._from_tree
        self._tree.on_close = lambda _: self.stopping.set()  # Only a bug of ours breaks it.
        self.send = self._tree.send
        self.exchange = Exchange(HEAD, self.send, self.load_service)
        root.attach(link, create.settings).add_done_callback(lambda _: self._break())

    # Life.

    def open(self) -> None:
        """The daemons are up: take the jobs that came meanwhile, and all later ones."""
        self.ready = True
        for job in list(self.jobs.values()):
            job.run.enqueue()

    def creator_gone(self) -> None:
        if not (self.ready and self.create.detached):
            self.stopping.set()

    async def end_jobs(self, reason: str) -> None:
        """Give every job its grace period, and its client a moment to take the result."""
        self.stopping.set()
        runs = [job.run for job in self.jobs.values() if job.parent is None]
        self._idle.clear()
        for run in reversed(runs):
            run.interrupt(signal.SIGTERM, reason)
        if self.jobs and not self._tree.closed:
            try:
                async with asyncio.timeout(max(run.spec.grace for run in runs) + LAST_WORDS):
                    await self._idle.wait()
            except TimeoutError:
                pass

    def _break(self) -> None:
        self._tree.close()
        self.stopping.set()

    # Jobs.

    def new_job(self, spec: JobSpec, run: Run, parent: int | None = None) -> Job:
        job = Job(next(self._numbers), spec, run, parent)
        self.jobs[job.id] = job
        self.set_state(job, "queued")
        return job

    def new_launch_name(self) -> str:
        family, number = divmod(next(self._launches), _JOBS_IN_A_FAMILY)
        return f"pyrun-{self._family}-{family}@{number + 1}"

    def admit(self, run: Run) -> None:
        if self.stopping.is_set():
            run.refuse(DisconnectedError(f"The universe {self.name} is stopping."))
        elif self.create.names_only:
            run.refuse(UsageError(f"{self.name} is only a name server.", "Use --name-server."))
        elif self.ready:
            run.enqueue()

    def set_state(self, job: Job, state: JobState) -> None:
        job.state = state
        for observer in self.observers:
            observer.job_changed(job)

    def retire(self, job: Job) -> None:
        if job.state != "ended":
            self.set_state(job, "ended")
            if job.map:  # Never launched, but rank 0's node may hold a port for it.
                self.exchange.start(job.map.hosts[0], ReleasePort(job.id))
        del self.jobs[job.id]
        self.queue.release(job.id)
        for observer in self.observers:
            observer.job_removed(job)
        if not self.jobs:
            self._idle.set()
        self.advance()

    def advance(self) -> None:
        """Launch whatever the queue can place now."""
        if self._advancing or self.stopping.is_set():
            return
        self._advancing = True  # A job that is refused below is retired, which comes back here.
        try:
            for number, outcome in self.queue.advance():
                if isinstance(outcome, PyrunError):
                    self.jobs[number].run.refuse(outcome)
                else:
                    self.jobs[number].run.placed(outcome)
        finally:
            self._advancing = False

    def load_service(self, name: str) -> None:
        if name in SERVICES and name not in self._services:
            self._services.add(name)
            __import__(SERVICES[name])
            sys.modules[SERVICES[name]].install(self)

    # The tree.

    def _from_tree(self, message: Record) -> None:
        if isinstance(message, tree.JobMessage):
            if (job := self.jobs.get(message.job)) and job.id in job.run.jobs:
                job.run.receive(job, message)
        elif isinstance(message, Routed):
            if message.target == HEAD:
                self.exchange.receive(message)
            else:
                self.send(message)  # For a node that is gone: the root will say so.
        elif isinstance(message, membership.NodesLost):
            self._lose(message)
        elif isinstance(message, membership.Leaving):
            self.nodes.drain([message.name])
            for run in {job.run: None for job in self.jobs.values() if job.map}:
                run.leave(message.name, message.time)
        elif self.on_start_news:
            self.on_start_news(message)
        elif isinstance(message, membership.Joined):
            self.nodes.add(message.nodes)

    def _lose(self, lost: membership.NodesLost) -> None:
        if self.on_start_news:
            self.on_start_news(lost)
        first, *below = lost.names
        self.nodes.remove([first], lost.reason)
        self.nodes.remove(below, f"It was reached through {first}, which is lost.")
        reason = f"The link to the daemon on {first} was lost. {lost.reason}"
        for run in {job.run: None for job in self.jobs.values() if job.map}:
            run.lose(lost.names, reason, lost.time)
        self.exchange.lose(set(lost.names))
        self.advance()
