"""The real copies of an elastic job, in the simulation's loop and over its links.

`check(seed)` crashes, cuts, terminates and restarts nodes, the head's too, and fails ranks.
"""

import asyncio
import random
import signal
import time
from functools import partial

from pyrun.orted.head.copies.copy import Copy
from pyrun.orted.head.copies.endpoint import Unreachable
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.protocol import client, tree
from pyrun.protocol.copies import Credentials, Meet, Meeting
from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.placement import AppPlacement, Placement
from pyrun.protocol.report import Failure
from pyrun.protocol.settings import UniverseSettings

from .simulation import SlowLink, simulate

HEAD, NAMES = "a", "abcd"
MEETING = Meeting(HEAD, 1, least=2, most=3, patience=5000.0)
PLACEMENT = Placement([AppPlacement(2)], nnodes=3, min_nodes=2)
SPEC = JobSpec([App(["train"], "/")], PLACEMENT, max_restarts=50, grace=5.0)
CALM = 90.0  # Seconds in which the job recovers from any one fault.


class Ranks:
    """They run until the world is done. Like DDP's, they fail when a peer's are gone."""

    def __init__(self, node, _services, launch, _command, up, sink, scope):
        self.node, self.launch, self._up, self._sink, self._scope = node, launch, up, sink, scope
        self._key, self.running = (launch.job, launch.attempt), False

    def start(self):
        world = self.node.world
        if self.node.ranks and self.node.ranks.running:
            world.errors.append(f"{self.node.name} runs two attempts at once")
        self.running, self.node.ranks = True, self
        self._up(tree.Started(*self._key))
        self._sink(tree.Output(*self._key, 0, tree.STDOUT, 0.0, self.node.name.encode()))

    def send(self, message):
        if isinstance(message, tree.StopRanks):
            self.stop(message.signal)

    def stop(self, _number):
        self._scope.call_later(self.node.world.rng.choice((0.01, 2)), self.end)

    def abandon(self, then):
        self.running = False
        then()

    def end(self, status=0):
        if self.running:
            self.running = False
            failure = Failure("exit", status, time.time(), self._key[0], [0], [self.node.name])
            if status:
                self._up(tree.Failed(*self._key, failure))
            self._up(tree.Ended(*self._key, [failure] * bool(status), []))
            self._up(tree.OutputEnded(*self._key))


class Node:
    """One life of a copy, with its client. It is the copy's endpoint too."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.links, self.heard, self.ranks, self.cut = [], [], None, False
        self.link, theirs = SlowLink.pair(world.rng)
        self.link.on_message = self.heard.append
        meet = Meet("simulated", MEETING, Credentials(b"", ""), UniverseSettings())
        parts = self, ShepherdPool(None), name, lambda _: None, partial(Ranks, self)
        self.task = asyncio.create_task(Copy(meet, client.Submit(1, SPEC), theirs, *parts).run())

    async def is_ours(self):
        return self.name == HEAD

    def listen(self, on_visitor):
        self.on_visitor = on_visitor
        return partial(setattr, self, "on_visitor", None)

    def turned_away(self):
        return ""

    async def connect(self, here=False):
        await asyncio.sleep(0.01)
        head = self.world.nodes.get(HEAD)
        if self.cut or not head or head.cut or not getattr(head, "on_visitor", None):
            raise Unreachable("no answer")
        ours, theirs = SlowLink.pair(self.world.rng)
        theirs.on_message = partial(head.on_visitor, theirs)
        self.links.append(ours)
        head.links.append(theirs)
        return ours

    def sever(self, silently):
        self.cut = True
        for link in self.links:
            if not silently:
                link.send(None)
            link.cut = link.other.cut = True

    def told(self, kind):
        return [message for message in self.heard if isinstance(message, kind)]


class CopiesWorld:
    def __init__(self, seed, errors):
        self.rng, self.errors = random.Random(seed), errors
        self.nodes = {}

    async def start(self, _names):
        for name in self.rng.sample(NAMES[:3], 3):
            self.nodes[name] = Node(self, name)
            await asyncio.sleep(self.rng.uniform(0, 5))

    def stop(self):
        pass

    def running(self):
        return [node for node in self.nodes.values() if node.ranks and node.ranks.running]

    async def fault(self, kind, name):
        node = self.nodes[name]
        peers = [
            each.ranks for each in self.running() if each is not node and node in self.running()
        ]
        if kind == "terminate":
            node.link.send(client.Interrupt(1, int(signal.SIGTERM)))
            await node.task
            await asyncio.sleep(1)
            assert [each.result.status for each in node.told(client.Finished)] == [143]
            assert not (node.ranks and node.ranks.running)
            del self.nodes[name]
            return
        if kind == "ranks first" and node.ranks:  # As when a pod's processes are killed one by one.
            node.ranks.end(137)
            await asyncio.sleep(0.2)
        node.sever(silently=kind == "cut")
        for ranks in peers if self.rng.random() < 0.5 else ():
            ranks.end(1)
        if kind == "cut":
            await asyncio.sleep(self.rng.uniform(1, 60))
            node.cut = False
        else:
            del self.nodes[name]


async def scenario(world):
    rng, failures = world.rng, 0
    await asyncio.sleep(CALM)
    for _ in range(rng.randint(1, 8)):
        before = {node: node.ranks.launch for node in world.running()}
        absent = [name for name in NAMES if name not in world.nodes]
        kind = rng.choice(["crash", "cut", "terminate", "ranks first", "fail", "join", "join"])
        if kind == "fail" and before:
            failures += 1
            rng.choice(list(before)).ranks.end(3)
        elif kind != "join" and kind != "fail" and len(world.nodes) > 1:
            victim = rng.choice(list(world.nodes))
            # The count lives in the copies that were in the last attempt.
            if victim != HEAD or not failures or len(before) > 1:
                await world.fault(kind, victim)
        if absent and (kind == "join" or len(world.nodes) < 2):
            world.nodes[absent[0]] = Node(world, absent[0])
        await asyncio.sleep(CALM)
        if HEAD not in world.nodes:
            assert not world.running(), "Ranks run without a head."
            world.nodes[HEAD] = Node(world, HEAD)
            await asyncio.sleep(CALM)
        check_attempt(world, before, failures)

    for name in [name for name in NAMES if name not in world.nodes][: max(2 - len(world.nodes), 0)]:
        world.nodes[name] = Node(world, name)
    await asyncio.sleep(CALM)
    for node in world.running():
        node.ranks.end()
    await asyncio.gather(*(node.task for node in world.nodes.values()))
    await asyncio.sleep(1)
    for node in world.nodes.values():
        assert [each.result.status for each in node.told(client.Finished)] == [0]
        assert {each.data for each in node.told(client.Printed)} <= {node.name.encode()}
        attempts = [each.attempt for each in node.told(client.Launched)]
        assert attempts == sorted(set(attempts)), "An attempt's number was used twice."


def check_attempt(world, before, failures):
    running, size = world.running(), min(len(world.nodes), MEETING.most)
    assert len(running) == (size if size >= MEETING.least else 0), "The job has the wrong size."
    launches = {node: node.ranks.launch for node in running}
    assert len({launch.attempt for launch in launches.values()}) <= 1
    for node, launch in launches.items():
        assert launch.restarts == failures, "A change of size was counted, or a failure was not."
        if node in before and launch.attempt == before[node].attempt + 1:
            seat = before[node].map.index_of(node.name)
            assert seat >= size or launch.map.index_of(node.name) == seat, "A node lost its number."


def check(seed):
    try:
        simulate(scenario, seed, make_world=CopiesWorld)
    except AssertionError as error:
        raise AssertionError(f"Seed {seed}: {error}") from error
