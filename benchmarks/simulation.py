"""Thousands of nodes in one process: the real head and daemons, over links that only keep time.

Ranks are stand-ins, which go through a key exchange and a barrier, and exit. Each daemon has a
clock of its own, which advances by the CPU time that its code really takes; a message arrives after
its sender's earlier ones have left, plus a delay. The head's clock at the end is the critical path.

Frames are encoded and decoded on the head's links, and on the way to each daemon's last child,
which is the slowest way down. Elsewhere records are handed over as they are, or a launch would be
decoded 16,384 times. TLS and heartbeats are left out.

    python -m benchmarks.simulation NODES RANKS_PER_NODE      prints the figures as JSON
"""

import asyncio
import gc
import heapq
import itertools
import json
import os
import pickle
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import uvloop

from pyrun.orted.head.head import head_of
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree import bootstrap
from pyrun.protocol import client, tree
from pyrun.protocol.frames import FrameReader, encode
from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.link import Link
from pyrun.protocol.membership import Adopt, Join
from pyrun.protocol.placement import AppPlacement, Host, HostList, Placement
from pyrun.protocol.settings import UniverseSettings

DELAY = 100e-6  # Seconds, one way.
BANDWIDTH = 1.25e9  # Bytes a second out of each node: 10 Gb/s.
KEY_SIZE = 32  # Bytes that each rank puts.
FANOUT = 32
SETTINGS = UniverseSettings(launcher="simulated", fanout=FANOUT, heartbeat_timeout=1e6)
LISTENER = SimpleNamespace(addresses=["10.0.0.1"], port=1)
FOR_EVER = 1e6


class StandInRanks:
    """Takes the place of a node's LocalJob."""

    def __init__(self, node, launch, up, scope):
        self._job, self._up = launch.job, up
        self._count = len(launch.map.on(node.name))

    def start(self):
        self._up(tree.Started(self._job, 0))
        self._up(tree.Contribution(self._job, 0, "barrier", 0, bytes(KEY_SIZE * self._count)))

    def send(self, message):
        match message:
            case tree.Release(round=0):
                self._up(tree.Contribution(self._job, 0, "barrier", 1, b""))
            case tree.Release(round=1):
                self._up(tree.Ended(self._job, 0, [], []))
                self._up(tree.OutputEnded(self._job, 0))

    def abandon(self, then):
        then()


class SimulatedDaemon(Daemon):
    def __init__(self, name, shepherds, root=False):
        super().__init__(name, shepherds, root, make_local_job=StandInRanks)

    def info(self, address, slots=None):
        info = super().info(address, slots)
        return info.replace(
            machine=info.machine.replace(identity=f"{self.name} {info.machine.identity}")
        )


class NoCommands:
    all_at_once = False

    def commands(self, request, daemon):
        return []


def prepare():
    bootstrap.LAUNCHERS._loaded["simulated"] = NoCommands()
    bootstrap._PROGRESS = FOR_EVER  # Its timer runs on the real clock.


async def settle():
    """Let the process that has just got a message run until it has nothing to do."""
    for _ in range(12):
        await asyncio.sleep(0)


class HeadProcess:
    """The head with its own daemon. Its links' frames come in by `feed`, and go out by `emit`."""

    def __init__(self, nodes, ranks_per_node, emit):
        self.hosts = [Host(f"node{index:05}", ranks_per_node) for index in range(nodes)]
        root = SimulatedDaemon("(head)", ShepherdPool(None), root=True)
        self.head = head_of(root, client.Create("simulated", self.hosts, SETTINGS))
        root.bootstrap = bootstrap.Bootstrap(
            root, LISTENER, Adopt("simulated", SETTINGS, self.hosts, FOR_EVER)
        )
        root.bootstrap.start()
        self.children = list(root.bootstrap._expected)
        self._links = {name: self._link(name, emit) for name in [*self.children, "client"]}
        for name in self.children:
            link = self._links[name][0]
            link.on_message = lambda first, link=link: root.bootstrap._visit(link, first)
        self.head.add_client(self._links["client"][0])
        self.starting = asyncio.create_task(self._start(root.bootstrap))

    @staticmethod
    def _link(name, emit):
        link = Link()
        link.send = lambda record: emit(name, record, encode(record))
        return link, FrameReader()

    async def _start(self, gathering):
        self.head.nodes.open((await gathering.gather()).nodes)

    async def feed(self, name, frame):
        link, reader = self._links[name]
        for record in reader.feed(frame):
            link.on_message(record)
        await settle()


class Process:
    def __init__(self):
        self.clock = self.wire_free = 0.0


class Simulation:
    def __init__(self, nodes, ranks_per_node):
        self._events, self._order = [], itertools.count()
        self._tasks = []
        self._running, self._since = Process(), time.process_time()
        self._at_head = self._running
        self.heard = []  # By the head: each link's name with a frame, and None between the phases.
        self.traffic = Counter()
        self.result = None
        self.head = HeadProcess(nodes, ranks_per_node, self._from_head)
        self._children = {
            name: self._node(name, self._to_head(name)) for name in self.head.children
        }

    def _now(self):
        now = time.process_time()
        self._running.clock += now - self._since
        self._since = now
        return self._running.clock

    def _post(self, process, size, arrive):
        sender = self._running
        sender.wire_free = max(sender.wire_free, self._now()) + size / BANDWIDTH
        heapq.heappush(self._events, (sender.wire_free + DELAY, next(self._order), process, arrive))

    def _to_head(self, name):
        def send(record):
            frame = b"".join(encode(record))

            async def arrive():
                self.heard.append((name, frame))
                self.traffic.update(messages=1, bytes_in=len(frame))
                await self.head.feed(name, frame)

            self._post(self._at_head, len(frame), arrive)

        return send

    def _from_head(self, name, record, pieces):
        self.traffic.update(messages=1, bytes_out=sum(map(len, pieces)))
        if name == "client":
            self.result = record.result if isinstance(record, client.Finished) else self.result
        else:
            self._deliver(*self._children[name], record, pieces, name == self.head.children[-1])

    def _deliver(self, process, link, record, pieces, decode):
        async def arrive():
            link.on_message(next(FrameReader().feed(b"".join(pieces))) if decode else record)
            await asyncio.sleep(0)

        self._post(process, sum(map(len, pieces)), arrive)

    def _node(self, name, send_up, slowest=False):
        """A daemon that asks to join. Returns its process, and its end of the link."""
        process, link = Process(), Link()
        slowest = slowest or name == self.head.children[-1]
        link.send = send_up
        daemon = SimulatedDaemon(name, ShepherdPool(None))

        def adopted(terms):
            daemon.attach(link, terms.settings)
            daemon.bootstrap = bootstrap.Bootstrap(daemon, LISTENER, terms)
            daemon.bootstrap.start()
            below = list(daemon.bootstrap._expected)
            for child in below:
                self._child(process, daemon, child, slowest and child == below[-1])
            self._tasks.append(asyncio.create_task(report()))

        async def report():
            joined = await daemon.bootstrap.gather()
            link.send(joined.replace(nodes=[daemon.info("10.0.0.1"), *joined.nodes]))

        link.on_message = adopted
        send_up(Join(name))
        return process, link

    def _child(self, parent, daemon, name, slowest):
        link = Link()
        link.on_message = lambda first: daemon.bootstrap._visit(link, first)

        def send_up(record):
            self._deliver(parent, link, record, encode(record), slowest)

        process, far = self._node(name, send_up, slowest)
        link.send = lambda record: self._deliver(process, far, record, encode(record), slowest)

    async def run(self):
        """Until no message is under way. Returns the traffic at the head."""
        while self._events:
            when, _, self._running, arrive = heapq.heappop(self._events)
            self._running.clock, self._since = max(self._running.clock, when), time.process_time()
            await arrive()
            await asyncio.sleep(0)
            self._now()
        self.heard.append(None)
        traffic, self.traffic = dict(self.traffic), Counter()
        return traffic

    async def launch(self):
        self._running, self._since = self._at_head, time.process_time()
        began = self._at_head.clock = max(self._at_head.clock, self._at_head.wire_free)
        placement = Placement([AppPlacement(hosts=HostList.of(self.head.hosts))])
        spec = JobSpec([App(["solver"], "/")], placement, {f"V{n}": "x" * 40 for n in range(60)})
        self._since = time.process_time()  # Reading the hosts was the client's work.
        self._to_head("client")(client.Submit(1, spec))
        traffic = await self.run()
        return traffic | {"critical_path": self._at_head.clock - began}


async def simulate(nodes, ranks_per_node):
    gc.disable()  # A collection of all the daemons' objects would be charged to one of them.
    simulation = Simulation(nodes, ranks_per_node)
    start, job = await simulation.run(), await simulation.launch()
    assert (simulation.result.status, simulation.result.size) == (0, nodes * ranks_per_node)
    # The head's own CPU time and memory: the same frames again, to a head in a process by itself.
    replayed = subprocess.run(
        [sys.executable, "-m", __spec__.name, str(nodes), str(ranks_per_node), "--replay"],
        input=pickle.dumps(simulation.heard),
        stdout=subprocess.PIPE,
        check=True,
    )
    alone = json.loads(replayed.stdout)
    return {"start": start | alone[0], "job": job | alone[1]}


async def replay(nodes, ranks_per_node):
    heard, phases, finished = pickle.load(sys.stdin.buffer)[::-1], [], []
    began = time.process_time()
    head = HeadProcess(nodes, ranks_per_node, lambda _, record, __: finished.append(type(record)))
    while heard:
        if message := heard.pop():
            await head.feed(*message)
            continue
        with open("/proc/self/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        phases.append({"cpu": time.process_time() - began, "peak_mb": peak / 1024})
        began = time.process_time()
    assert client.Finished in finished
    return phases


if __name__ == "__main__":
    prepare()
    work = replay if "--replay" in sys.argv else simulate
    print(json.dumps(uvloop.new_event_loop().run_until_complete(work(*map(int, sys.argv[1:3])))))
    sys.stdout.flush()
    os._exit(0)  # Freeing 16,384 daemons takes seconds.
