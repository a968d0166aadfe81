"""The head of one universe: it joins up its clients, its jobs, its nodes and its services."""

import asyncio
import itertools
import os
import signal
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from pyrun.orted.head.clients import Client
from pyrun.orted.head.events import Event, EventStream, ForOwner, JobRemoved
from pyrun.orted.head.job.driver import JobDriver
from pyrun.orted.head.job.runtime import Runtime
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.scheduler import Scheduler
from pyrun.orted.node.daemon import LAST_WORDS, Daemon
from pyrun.orted.running import background, log
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol import client, membership, tree
from pyrun.protocol.calls import HEAD, Routed
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import Link, MemoryLink
from pyrun.protocol.record import Record

if TYPE_CHECKING:
    from pyrun.orted.head.detached import DetachedJobs
    from pyrun.orted.head.job.roster import Crew
    from pyrun.orted.head.sweeps.sweeper import Sweeper
    from pyrun.protocol.sweeps import Sweep

NO_NODE = "(head)"  # The name of the head's own daemon, if its host is to run no ranks.
_JOBS_IN_A_FAMILY = 1 << 15  # Open MPI keeps 16 bits for the number in a job's name.


class Head:
    def __init__(
        self,
        create: client.Create,
        root: str,
        link: Link,
        own_addresses: Callable[[], Iterable[str]],
    ) -> None:
        """`link` leads to the daemon in this process, which is called `root`."""
        self.create = create
        self.events = EventStream()
        self.scheduler = Scheduler()
        self.exchange = Exchange(HEAD, link.send, self._load_service)
        self.nodes = Nodes(create, root, own_addresses, self.events, self.scheduler, self.exchange)
        self.drivers: dict[int, JobDriver] = {}  # Of the submitted jobs.
        self.sweeps: dict[int, Sweeper] = {}  # Their numbers are among the jobs'.
        self._detached: DetachedJobs | None = None
        self.client_links: set[Link] = set()
        self.stopping = asyncio.Event()
        self.failure: PyrunError | None = None  # Why it stops, if nobody asked it to.
        # While the daemons start, whoever starts them hears what they say.
        self.on_start_news: Callable[[Record], None] | None = None
        self._tree = link
        self._runtime = Runtime(
            self.events,
            self.scheduler,
            self.nodes,
            self.exchange,
            link.send,
            self._new_launch_name,
            not create.resident,
        )
        self._launches = itertools.count()
        self._family = os.urandom(16).hex()  # Not to be guessed: PMIx admits ranks by it.
        self.services: set[str] = set()
        self._idle = asyncio.Event()
        link.on_message, link.on_close = self._from_tree, self._broken
        self.events.subscribe(self._note)

    # Life.

    def add_client(self, link: Link, creator: bool = False) -> Client:
        def gone() -> None:
            self.client_links.discard(link)
            if creator and not (self.nodes.opened and self.create.detached):
                self.stop()

        self.client_links.add(link)
        return Client(
            link, self.exchange, self.submit, self._begin_sweep, self.scheduler.resume, gone
        )

    def stop(self) -> None:
        self.scheduler.open = False
        self.stopping.set()

    async def end_jobs(self, reason: str) -> None:
        """Give every job its grace period, and its client a moment to take the result."""
        self.stop()
        grace = max((job.spec.grace for job in self.events.jobs.values()), default=0)
        for sweeper in self.sweeps.values():  # A user knows nothing of a sweep's own universe.
            sweeper.interrupt(signal.SIGTERM, reason * self.create.detached)
        for driver in list(self.drivers.values()):
            driver.interrupt(signal.SIGTERM, reason)
        self._idle.clear()
        if self.drivers and not self._tree.closed:
            try:
                async with asyncio.timeout(grace + LAST_WORDS):
                    await self._idle.wait()
            except TimeoutError:
                pass

    async def close_journals(self) -> None:
        """Once the jobs have ended, or could not start. A mount that hangs is not waited for."""
        for sweeper in self.sweeps.values():
            sweeper.interrupt(signal.SIGTERM)
        closing = [sweeper.task for sweeper in self.sweeps.values()]
        if closing:
            await asyncio.wait(closing, timeout=LAST_WORDS)
        if self._detached:
            await asyncio.wait([background(self._detached.close())], timeout=LAST_WORDS)

    def _broken(self, reason: str) -> None:
        """Only a bug of ours breaks the link to our own daemon."""
        self.failure = PyrunError(f"The head has failed. {reason}", "Please report it.")
        self.stop()

    # Jobs.

    def submit(
        self,
        spec: JobSpec,
        owner: Callable[[Record], None],
        may_start: Callable[[], bool],
        crew: "Crew | None" = None,
        number: int = 0,
        attempts: int = 0,
    ) -> JobDriver:
        """A job that comes from a journal has its `number`, and may have had `attempts`."""
        number, name = number or next(self.events.job_numbers), self.create.name
        self.events.follow(number, owner)
        driver = self.drivers[number] = JobDriver(self._runtime, number, spec, may_start, crew)
        if attempts:
            driver.resume(attempts)
        if self.stopping.is_set():
            driver.start(DisconnectedError(f"The universe {name} is stopping."))
        elif self.create.names_only:
            driver.start(UsageError(f"{name} is only a name server.", "Use --name-server."))
        else:
            driver.start()
        return driver

    def _begin_sweep(
        self,
        sweep: "Sweep",
        owner: Callable[[Record], None],
        may_start: Callable[[], bool],
        number: int = 0,
    ) -> "Sweeper":
        from pyrun.orted.head.sweeps.sweeper import Sweeper

        number, patient = number or next(self.events.job_numbers), self.create.detached
        sweeper = Sweeper(number, sweep, self.submit, self.nodes, owner, may_start, patient)
        self.sweeps[number] = sweeper
        sweeper.task.add_done_callback(lambda _: self.sweeps.pop(number))
        if self.stopping.is_set():
            sweeper.interrupt(signal.SIGTERM, "Its universe was stopped.")
        return sweeper

    def detached_jobs(self) -> "DetachedJobs":
        from pyrun.orted.head.detached import DetachedJobs

        def start(
            number: int, work: "JobSpec | Sweep", owner: Callable[[Record], None], attempts: int
        ) -> JobDriver | None:
            if isinstance(work, JobSpec):
                return self.submit(work, owner, lambda: True, None, number, attempts)
            self._begin_sweep(work, owner, lambda: True, number)
            return None

        if not self._detached:
            parts = self.create, self.events, self.nodes, self.exchange
            self._detached = DetachedJobs(*parts, start, self.stopping.is_set)
        return self._detached

    def _signal_unlisted(
        self, number: int, signal_number: int, ends: bool
    ) -> "Awaitable[None] | bool":
        """For `pyorted kill`, of what has a number but no ranks. False if there is none such."""
        detail = "It was ended with `pyorted kill`."
        if not (sweeper := self.sweeps.get(number)):
            return bool(
                ends and self._detached and self._detached.cancel(number, signal_number, detail)
            )
        if not ends:
            sweeper.forward(signal_number)
            return True
        sweeper.interrupt(signal_number, detail)
        return asyncio.shield(sweeper.task)

    def _new_launch_name(self) -> str:
        family, number = divmod(next(self._launches), _JOBS_IN_A_FAMILY)
        return f"pyrun-{self._family}-{family}@{number + 1}"

    def _note(self, event: Event) -> None:
        if isinstance(event, ForOwner):
            if isinstance(event.message, client.Finished):
                log(f"Job {event.job} ended with status {event.message.result.status}.")
        elif isinstance(event, JobRemoved):
            self.drivers.pop(event.job.id, None)
            if not self.drivers:
                self._idle.set()

    def _load_service(self, name: str) -> None:
        """At the first call of its protocol module, so that a launch pays only for what it uses."""
        if name == "detached":
            self.detached_jobs()
        elif name not in self.services:
            from pyrun.orted.head.services import install

            install(
                name,
                self._runtime,
                self.drivers,
                self.create,
                self.stopping.is_set,
                self.stop,
                self._signal_unlisted,
            )
            self.services.add(name)

    # The tree.

    def _from_tree(self, message: Record) -> None:
        if isinstance(message, tree.JobMessage):
            if job := self.events.jobs.get(message.job):
                self.drivers[job.root].receive(message)
        elif isinstance(message, Routed):
            if message.target == HEAD:
                self.exchange.receive(message)
            else:
                self._tree.send(message)  # For a node that is gone: the root will say so.
        elif isinstance(message, membership.Leaving):
            self._tell_jobs(message)
            self.nodes.leave(message.name)
        elif isinstance(message, membership.NodesLost):
            if self.on_start_news:
                self.on_start_news(message)
            self.nodes.lose(message)
            self._tell_jobs(message)
            self.exchange.lose(set(message.names))
        elif isinstance(message, membership.Signalled):
            for sweeper in self.sweeps.values():
                sweeper.warned(message.signal)
            for driver in list(self.drivers.values()):
                driver.note_signal(message.signal)
        elif self.on_start_news:
            self.on_start_news(message)
        elif isinstance(message, membership.Joined):
            self.nodes.add(message.nodes)

    def _tell_jobs(self, news: membership.NodesLost | membership.Leaving) -> None:
        for driver in list(self.drivers.values()):
            driver.lose(news)


def head_of(root: Daemon, create: client.Create) -> Head:
    ours, theirs = MemoryLink.pair()
    head = Head(create, root.name, ours, lambda: (c.link.local_address for c in root.children.all))
    root.services.head_exchange = head.exchange
    detached = root.attach(theirs, create.settings)
    detached.add_done_callback(lambda done: ours.abort(done.result() or ""))
    return head
