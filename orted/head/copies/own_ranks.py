"""A copy's own ranks. They run its command, and their input and output never leave the node."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from pyrun.mappers.mapping import map_job, needs_topology
from pyrun.orted.head.job.streams import Streams
from pyrun.orted.node.daemon import LAST_WORDS, Daemon
from pyrun.orted.node.isolation import JobOnNode, Up
from pyrun.orted.node.local_job import LocalJob, OutputSink
from pyrun.orted.node.services import NodeServices
from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.scope import Scope
from pyrun.orted.system.threads import in_thread
from pyrun.protocol import client, tree
from pyrun.protocol.calls import Refusal
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import STDIN_ALL, STDIN_NONE, App, JobSpec
from pyrun.protocol.jobmap import JobMap, Layout
from pyrun.protocol.placement import NodeOffer, Placement
from pyrun.protocol.record import Record
from pyrun.protocol.topology import Topology

MakeRanks = Callable[
    [NodeServices[LocalJob], tree.Launch, LocalCommand, Up, OutputSink, Scope], JobOnNode
]
_FOR_TIME_LIMITS = ("SLURM_JOB_ID", "SLURM_JOB_END_TIME")


def shared_part(spec: JobSpec) -> JobSpec:
    """What the head and the other nodes get to know. No variable of the user's is in it."""
    placement = spec.placement
    return spec.replace(
        apps=[App(app.argv, "") for app in spec.apps],
        placement=Placement(nnodes=placement.nnodes, min_nodes=placement.min_nodes),
        env={name: spec.env[name] for name in _FOR_TIME_LIMITS if name in spec.env},
        stdin=STDIN_NONE,
        ship=[],
        shipping=None,
        want_map=False,
    )


class _Running:
    """One job's ranks here: the submitted job's, or those of one that it has spawned."""

    def __init__(self, launch: tree.Launch, scope: Scope) -> None:
        self.key = launch.job, launch.attempt
        self.scope = scope
        self.ranks: JobOnNode | None = None
        self.done = asyncio.Event()  # Its output has ended too.

    def send(self, message: Record) -> None:
        if self.ranks and not self.done.is_set():
            self.scope.run(self.ranks.send, message)


class OwnRanks:
    def __init__(
        self, submit: client.Submit, tell: Callable[[Record], None], make_ranks: MakeRanks
    ) -> None:
        self.layout = Layout(0)
        self.refusal: Refusal | None = None
        self._spec, self._make_ranks = submit.spec, make_ranks
        self._placement = submit.spec.placement.replace(nnodes=None, min_nodes=None)
        self._topology: Topology | None = None
        self._running: dict[int, _Running] = {}  # By job.
        self._tell = tell
        self._streams = Streams(submit.ticket, tell, self._send)

    async def place(self, daemon: Daemon) -> None:
        """Map this node's ranks, as if it had the job to itself."""
        node = daemon.services
        try:
            if needs_topology(self._placement) or self._spec.want_map:
                from pyrun.mappers.machine import own_topology

                self._topology = await in_thread(own_topology)
            offer = NodeOffer(node.name, node.cores, node.threads, None, self._topology)
            job_map = map_job(
                self._placement, [offer.replace(hostname=self._spec.host, quota=node.quota)]
            )
            self.layout = job_map.layout_of(node.name)
        except PyrunError as error:
            self.refusal = Refusal.of(error)

    def mapped(self, job_map: JobMap, name: str) -> client.Mapped:
        from pyrun.protocol.survey import Topologies

        known = Topologies([(self._topology, [name])]) if self._topology else None
        return client.Mapped(0, job_map, known, self._placement)

    def make(
        self, node: NodeServices[LocalJob], launch: tree.Launch, up: Up, scope: Scope
    ) -> JobOnNode:
        """For the daemon, in place of the command that came with the launch."""
        spec = self._spawned(launch.spec) if launch.parent else self._spec
        spec = spec.replace(want_ranks=launch.spec.want_ranks, grace=launch.spec.grace)
        spec = spec.replace(want_usage=spec.want_usage or launch.spec.want_usage)
        if not launch.parent:
            self._running.clear()
            self._streams.begin(launch.job, launch.attempt)
        running = self._running[launch.job] = _Running(launch, scope)
        reads = spec.stdin == STDIN_ALL or spec.stdin in launch.map.ranks_on(node.name)

        def report(message: Record) -> None:
            if isinstance(message, tree.StdinTaken):
                self._streams.taken(message.wanted)
                return
            if isinstance(message, tree.Stored):
                from pyrun.protocol.ship import Stored

                self._streams.note_activity()
                self._tell(Stored(0, *message._values()))
                return
            if isinstance(message, tree.Started) and reads:
                self._streams.open_input()
            elif isinstance(message, tree.OutputEnded):
                running.done.set()
            up(message)

        def show_life(interval: float) -> None:
            """The head sees no output, and yet watches for a stall."""
            if not running.done.is_set() and self._running.get(launch.job) is running:
                if self._streams.silence() <= interval:
                    up(tree.Printing(*running.key))
                scope.call_later(interval, show_life, interval)

        if spec.stall_timeout:
            show_life(min(spec.stall_timeout / 4, 1))
        own, command = launch.replace(spec=spec), LocalCommand.of(spec)
        running.ranks = self._make_ranks(node, own, command, report, self._streams.print, scope)
        return running.ranks

    def _spawned(self, child: JobSpec) -> JobSpec:
        """The programs that a rank asked for, in this copy's directory and with its variables."""
        apps = [app.spawned_by(self._spec.apps[0]) for app in child.apps]
        changes = {"placement": child.placement, "stdin": STDIN_NONE, "preload": []}
        return self._spec.replace(apps=apps, name="", **changes)

    def _send(self, message: Record) -> None:
        if isinstance(message, tree.JobMessage) and (running := self._running.get(message.job)):
            running.send(message)

    # For the client.

    def receive(self, message: Record) -> None:
        if isinstance(message, client.Written):
            self._streams.written(message.job, message.size)
        elif isinstance(message, client.Input):
            self._streams.input(message.data)
        elif message._tag == "ship.Piece":  # By name: a plain run does not load that module.
            piece = tree.Files(*message._values()[1:])
            if (running := self._running.get(piece.job)) and running.key[1] == piece.attempt:
                running.send(piece)

    def restart(self) -> None:
        self._streams.restart()

    def orphan(self) -> None:
        self._streams.orphan()

    def signal(self, number: int) -> None:
        """Only these ranks get it: a scheduler signals every copy."""
        self._streams.signalled(number)
        for running in self._running.values():
            running.send(tree.SignalRanks(*running.key, number))

    # Without a head.

    async def stop(self) -> None:
        """Give the ranks their grace period, and return when their output has been passed on."""
        for number, seconds in (signal.SIGTERM, self._spec.grace), (signal.SIGKILL, LAST_WORDS):
            self._stop(number)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    for running in self._running.values():
                        await running.done.wait()
        self._running.clear()

    def kill(self) -> None:
        self._stop(signal.SIGKILL)

    def _stop(self, number: int) -> None:
        for running in self._running.values():
            running.send(tree.StopRanks(*running.key, int(number)))
