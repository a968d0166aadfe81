"""The real head and node daemons, over links in memory and on a virtual clock.

Only the ranks are stand-ins. A scenario is a coroutine that gets a `World`:

    async def scenario(world):
        client = world.connect()
        job = client.submit(Plan(ranks=2, seconds=60))
        await asyncio.sleep(10)          # It takes no time.
        world.crash("a")
        await job.finished.wait()

    simulate(scenario, seed=1)

Each message takes a random time, which the seed decides. The world itself checks that no slot, core
or GPU is held twice, and `simulate` that the daemons log no exception but those injected.
"""

import asyncio
import random
import signal
import sys
import time
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

from pyrun.orted.head.events import ForOwner, JobChanged, NodeChanged
from pyrun.orted.head.head import head_of
from pyrun.orted.launchers import LAUNCHERS
from pyrun.orted.node import local_job, services, survey
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree.bootstrap import Bootstrap
from pyrun.protocol import client, tree
from pyrun.protocol.calls import HEAD
from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.link import Link
from pyrun.protocol.membership import Adopt, Join, Joined, Machine, NodeInfo
from pyrun.protocol.placement import AppPlacement, Host, Placement, Policy
from pyrun.protocol.report import Failure
from pyrun.protocol.services import Spawn
from pyrun.protocol.settings import UniverseSettings
from pyrun.protocol.topology import Gpu, Topology

CORES, GPUS = 3, 3  # Of each node.
ROOT = "root"  # The head's own node, which every job fits on.
CHUNK = bytes(1 << 19)
SETTINGS = UniverseSettings(launcher="simulated", fanout=2)
_EACH, _ALL = tuple((cpu,) for cpu in range(CORES)), (tuple(range(CORES)),)
_GPUS = tuple(Gpu(str(n), _ALL[0]) for n in range(GPUS))
TOPOLOGY = Topology(_ALL, _ALL, _ALL, _EACH, _EACH, _EACH, _EACH, gpus=_GPUS)
_LISTENER = SimpleNamespace(addresses=["10.0.0.1"], port=1)
_END_OF_TIME = 1e5


class Injected(Exception):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    """Where another loop would wait, this one moves its clock on."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = SimpleNamespace(select=self._skip)

    def time(self):
        return self._now

    def _skip(self, seconds):
        assert seconds is not None and self._now < _END_OF_TIME, "The scenario waits for ever."
        self._now += seconds

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class SlowLink(Link):
    """One end. Messages keep their order, and wait while the other end is `paused`."""

    def __init__(self, rng):
        super().__init__()
        self.paused = self.cut = False
        self._rng, self._loop = rng, asyncio.get_running_loop()
        self._under_way, self._backlog, self._moving = deque(), 0, False
        self._empty = asyncio.Event()

    @classmethod
    def pair(cls, rng):
        one, other = cls(rng), cls(rng)
        one.other, other.other = other, one
        return one, other

    @property
    def backlog(self):
        return self._backlog

    async def drained(self):
        await self._empty.wait()

    def send(self, record):
        if not self.closed and not self.cut:
            self._under_way.append(record)
            self._backlog += len(getattr(record, "data", b""))
            self._empty.clear()
            self.move()

    def close(self):
        self.send(None)
        self.closed = True

    def move(self):
        if not self._moving and self._under_way:
            self._moving = True
            self._loop.call_later(self._rng.choice((1e-4, 1e-3, 0.02)), self._arrive)

    def _arrive(self):
        self._moving, other = False, self.other
        for _ in range(0 if other.paused else self._rng.randint(1, len(self._under_way))):
            record = self._under_way.popleft()
            self._backlog -= len(getattr(record, "data", b""))
            if record is None:
                other.abort("The connection was closed.")
            elif not other.closed:
                other.heard = True
                other.deliver(record)
        if not self._under_way:
            self._empty.set()
        if not other.paused:
            self.move()


@dataclass
class Plan:
    """What a job asks for, and what its ranks do."""

    ranks: int = 1
    seconds: float = 1.0
    chunks: int = 1  # Of output from each rank. It may still be unsent when the rank ends.
    bound: bool = False
    gpus: bool = False
    restarts: int = 0
    failing: int = 0  # Rank 0 fails in so many attempts.
    stubborn: bool = False  # Only SIGKILL ends its ranks early.
    child: "Plan | None" = None  # Rank 0 spawns it.
    bug_at: int = 0  # Its n-th step on rank 0's node raises.


@dataclass
class SimulatedJob:
    """A job as its client sees it."""

    plan: Plan
    ticket: int
    results: list = field(default_factory=list)
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    launches: list = field(default_factory=list)  # The map of each attempt.
    due: int = 0  # Bytes of output in this attempt,
    received: int = 0  # and those that have arrived.
    touched: bool = False  # By a fault.
    number: int = 0

    @property
    def status(self):
        return self.results[0].result.status


class StandInRanks:
    """Takes the place of a LocalJob."""

    def __init__(self, world, node, launch, up, scope):
        self._world, self._node, self._up, self._scope = world, node, up, scope
        self._key, self._host = (launch.job, launch.attempt), node.name
        self._plan = world.plans[launch.spec.apps[0].argv[0]]
        self._map, self._ranks = launch.map, list(launch.map.ranks_on(node.name))
        self._slots = 0 if launch.parent else len(self._ranks)  # Spawning may oversubscribe.
        self._unsent = [rank for rank in self._ranks for _ in range(self._plan.chunks)]
        self._credit, self._steps = node.window, 0
        self._timer = None
        self._running = self._writing = False

    def start(self):
        self._step()
        self._running = self._writing = True
        self._book(1)
        self._up(tree.Started(*self._key))
        self._timer = self._scope.call_later(self._plan.seconds, self._exit)
        if self._plan.child and 0 in self._ranks:
            request = Spawn([self._world.app(self._plan.child)], [self._plan.child.ranks])
            self._node.exchange.start(HEAD, request, lambda _: None, job=self._key[0], rank=0)
        self._write()

    def send(self, message):
        self._step()
        if isinstance(message, tree.Credit):
            self._credit += message.size
            self._scope.call_soon(self._write)
        elif isinstance(message, tree.StopRanks):
            self.stop(message.signal)

    def stop(self, number):
        if self._running and (number == signal.SIGKILL or not self._plan.stubborn):
            self._unsent.clear()
            self._scope.call_later(0.01, self._end, [])

    def abandon(self, then):
        if self._running:
            self._book(-1)
        self._running = self._writing = False
        then()

    def _step(self):
        self._steps += 1
        if self._steps == self._plan.bug_at and 0 in self._ranks:
            raise Injected

    def _book(self, sign):
        held, host = self._world.held.setdefault(self._node, Counter()), self._host
        held["slots"] += sign * self._slots
        for kind, taken in ("core", self._map.cpus_taken), ("gpu", self._map.gpus_taken):
            for index in taken(host):
                held[kind, index] += sign
        if twice := [key for key in held if held[key] > (CORES if key == "slots" else 1)]:
            self._world.errors.append(f"{host} has given out {twice} twice")

    def _exit(self):
        self._step()
        job, attempt = self._key
        failures = []
        if self._running and attempt < self._plan.failing and 0 in self._ranks:
            failures = [Failure("exit", 3, time.time(), job, [0], [self._host])]
            self._up(tree.Failed(job, attempt, failures[0]))
        self._end(failures)

    def _end(self, failures):
        if self._running:
            self._running = False
            self._timer.cancel()
            self._book(-1)
            self._up(tree.Ended(*self._key, failures, []))
            self._write()

    def _write(self):
        while self._writing and self._unsent and self._credit > 0:
            self._credit -= len(CHUNK) + tree.OUTPUT_COST
            self._up(tree.Output(*self._key, self._unsent.pop(), tree.STDOUT, 0.0, CHUNK))
        if self._writing and not self._running and not self._unsent:
            self._writing = False
            self._up(tree.OutputEnded(*self._key))


class SimulatedClient:
    def __init__(self, world):
        self.jobs = []
        self._world = world
        self.link, self.heads_end = SlowLink.pair(world.rng)
        self.link.on_message = self._receive
        world.head.add_client(self.heads_end)

    def submit(self, plan):
        job = SimulatedJob(plan, len(self.jobs))
        self.jobs.append(job)
        policy = Policy(bind_to="core") if plan.bound else Policy()
        placement = Placement([AppPlacement(plan.ranks)], policy=policy, gpus_per_rank=+plan.gpus)
        app = self._world.app(plan)
        self._world.jobs[app.argv[0]] = job
        spec = JobSpec([app], placement, max_restarts=plan.restarts, grace=5.0)
        self.link.send(client.Submit(job.ticket, spec))
        return job

    def cancel(self, job):
        job.touched = True
        self.link.send(client.Interrupt(job.ticket, int(signal.SIGTERM)))

    def stall(self):
        self.link.paused = True

    def resume(self):
        self.link.paused = False
        self.heads_end.move()

    def hang_up(self):
        self.resume()
        self.link.close()

    def _receive(self, message):
        if not isinstance(message, client.TicketMessage):
            return
        job = self.jobs[message.ticket]
        if job.results:
            self._world.errors.append(f"{message._tag} came after the job's end")
        match message:
            case client.Launched(_, _, parent, job_map):
                job.launches += [] if parent else [job_map]
                job.due += (
                    job_map.size * (job.plan.child if parent else job.plan).chunks * len(CHUNK)
                )
            case client.Printed():
                job.received += len(message.data)
                size = len(message.data) + tree.OUTPUT_COST
                self.link.send(client.Written(job.ticket, message.job, size))
            case client.Restarting():
                job.due = job.received = 0
            case client.Finished():
                job.results.append(message)
                job.finished.set()


class World:
    """A resident universe: the head's own node, and a tree of others with two children each."""

    def __init__(self, seed, errors):
        self.rng, self.errors = random.Random(seed), errors
        self.daemons, self.held, self.plans, self.jobs = {}, {}, {}, {}
        self.doomed = {}  # Nodes that a fault has hit and that have not rejoined, with the time.
        self._parents, self._lives = {}, {}

    async def start(self, names):
        hosts = [Host(name, CORES) for name in names]
        self.root = root = self._daemon(ROOT)
        create = client.Create("simulated", [*hosts, Host(ROOT, CORES)], SETTINGS, resident=True)
        self.head = head_of(root, create)
        self.head.events.subscribe(self._watch)
        self.head.on_start_news = lambda _: None
        joined = await self._gather(root, Adopt("simulated", SETTINGS, hosts, 60.0))
        self.head.on_start_news = None
        root.bootstrap.open_to_all = True
        self.head.nodes.open([*joined.nodes, _info(ROOT)])

    def stop(self):
        self.root.abandon_jobs()

    def connect(self):
        return SimulatedClient(self)

    def app(self, plan):
        name = f"program{len(self.plans)}"
        self.plans[name] = plan
        return App([name], "/")

    # Faults.

    def join(self, name, parent=None):
        """Start a daemon. One that is cut off rejoins by itself, as real ones do."""
        self.daemons[name] = daemon = self._daemon(name)
        self._lives[name] = asyncio.create_task(self._live(daemon, parent or self.root))

    def terminate(self, name):
        self._doom(name)
        self.daemons[name].terminate()

    def crash(self, name):
        self._doom(name)
        self._lives[name].cancel()

    def cut(self, name):
        """Its link to its parent goes silent."""
        self._doom(name)
        link = self.daemons[name].parent
        link.cut = link.other.cut = True

    def inject(self, job, method, call):
        """Have that call of a method of the job's driver, in the head, raise."""
        if driver := self.head.drivers.get(job.number):
            part = driver if hasattr(driver, method) else driver._queueing
            job.touched, real, calls = True, getattr(part, method), iter(range(1, 1 << 30))

            def faulty(*args, **named):
                if next(calls) == call:
                    raise Injected
                return real(*args, **named)

            setattr(part, method, faulty)

    def is_attached(self, name):
        return name in self.daemons and name in self.head.nodes.up and name not in self.doomed

    def leaks(self):
        """What is still held, once all jobs are over."""
        queue = self.head.scheduler.queue
        nodes = queue.ledger.nodes.values()
        held = [node for node in nodes if node.used_slots or node.used_cpus or node.used_gpus]
        held += [*self.head.events.jobs, *self.head.drivers, *queue.waiting, *queue.parked]
        held += ["free slots"] * (queue.ledger.free != CORES * len(nodes))
        for daemon in self.root, *self.daemons.values():
            held += [
                (daemon.name, job) for job in (*daemon._jobs, *daemon._relays, *daemon._ports.held)
            ]
        return held + [each for counts in self.held.values() for each in +counts]

    def _doom(self, name):
        self.doomed.setdefault(name, time.time())
        for child, parent in self._parents.items():
            if parent == name:
                self._doom(child)
        for info in self.head.events.jobs.values():
            self._touch(info)

    def _touch(self, info):
        if info.map and self.doomed.keys() & set(info.map.hosts):
            self._job_of(info).touched = True

    def _job_of(self, info):
        return self.jobs[self.head.events.jobs[info.root].spec.apps[0].argv[0]]

    def _watch(self, event):
        if isinstance(event, NodeChanged) and event.info:
            self.doomed.pop(event.name, None)
        elif isinstance(event, JobChanged):
            self._job_of(event.job).number = event.job.root
            self._touch(event.job)
        elif isinstance(event, ForOwner) and (result := getattr(event.message, "result", None)):
            hosts = {host for failure in result.failures for host in failure.hosts}
            if not result.size and hosts & self.doomed.keys():  # Placed there, and never launched.
                self._job_of(self.head.events.jobs[event.job]).touched = True

    def _daemon(self, name):
        make = partial(StandInRanks, self)
        return Daemon(name, ShepherdPool(None), name == ROOT, make_local_job=make, clock=time.time)

    async def _gather(self, daemon, terms):
        daemon.bootstrap = bootstrap = Bootstrap(daemon, _LISTENER, terms)
        bootstrap.start()
        for name in list(bootstrap._expected):
            self.join(name, daemon)
        return await bootstrap.gather()

    async def _live(self, daemon, parent):
        ours = None
        try:
            while not daemon.leaving:
                ours, theirs = SlowLink.pair(self.rng)
                theirs.on_message = lambda first, to=parent, link=theirs: to.bootstrap._visit(
                    link, first
                )
                await self._serve(daemon, ours, parent.name)
                self._hang_up(daemon, ours)
                await asyncio.sleep(self.rng.uniform(0.5, 3))
                parent = self.root
        finally:
            self._hang_up(daemon, ours)
            del self.daemons[daemon.name]

    async def _serve(self, daemon, link, parent):
        answer = asyncio.get_running_loop().create_future()

        def answered(terms):
            adopted = isinstance(terms, Adopt)
            answer.done() or answer.set_result((terms, adopted and daemon.attach(link, SETTINGS)))

        link.on_message = link.on_close = answered
        link.send(Join(daemon.name))
        terms, detached = await answer
        if detached:
            self._parents[daemon.name] = parent
            below = await self._gather(daemon, terms) if terms.below else Joined([])
            link.send(below.replace(nodes=[_info(daemon.name), *below.nodes]))
            await detached

    def _hang_up(self, daemon, link):
        self._parents.pop(daemon.name, None)
        link.close()
        daemon.abandon_jobs()
        daemon.children.drop_all()


def _info(name):
    return NodeInfo(name, CORES, CORES, "10.0.0.1", 1, CORES, Machine(name, name))


def simulate(scenario, seed=0, nodes="abcd", make_world=World):
    """Run a scenario in a new world, and return what it returns."""
    loop, errors = VirtualLoop(), []
    world = make_world(seed, errors)

    def log_error(*_, **__):
        note(sys.exc_info()[1])

    def note(error):
        if not isinstance(error, Injected):
            errors.append("".join(traceback.format_exception(error)))

    async def main():
        await world.start(nodes)
        return await scenario(world)

    async def take_down():
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        world.stop()

    loop.set_exception_handler(lambda _, context: errors.append(repr(context)))
    launcher = SimpleNamespace(all_at_once=False, commands=lambda *_: [])
    with (
        mock.patch.object(time, "time", loop.time),
        mock.patch.object(traceback, "print_exc", log_error),
        mock.patch.object(traceback, "print_exception", note),
        mock.patch.object(services, "count_cpus", lambda: (CORES, CORES)),
        mock.patch.object(services, "cpu_quota", lambda: 0),
        mock.patch.object(survey, "own_topology", lambda: TOPOLOGY),
        mock.patch.object(local_job, "own_topology", lambda: TOPOLOGY),
        mock.patch.dict(LAUNCHERS._loaded, simulated=launcher),
    ):
        try:
            outcome = loop.run_until_complete(main())
        finally:
            loop.run_until_complete(take_down())
            loop.close()
            assert not errors, f"Seed {seed}:\n" + "\n".join(errors)
    return outcome
