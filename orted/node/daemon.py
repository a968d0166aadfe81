"""The node daemon: it runs its own node's ranks of each job, and relays for the daemons below it.

The one in the head's process is the root of the tree, and is like any other, but that its parent
is at the end of a MemoryLink. If the head's host is to run no ranks, its name is in no map.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pyrun.orted.node.isolation import IsolatedJob, JobOnNode, JobRelay, Up
from pyrun.orted.node.local_job import LocalJob, launched_by_head
from pyrun.orted.node.ports import Ports
from pyrun.orted.node.services import NodeServices
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.node.signal_relay import HOLD
from pyrun.orted.running import background, log
from pyrun.orted.system.scope import Scope
from pyrun.orted.tree.broadcast import broadcast
from pyrun.orted.tree.children import BEATS, MISSED_BEATS, Child, Children
from pyrun.orted.tree.exchange import Exchange, unreachable
from pyrun.orted.tree.reduce import Member
from pyrun.protocol import membership, tree
from pyrun.protocol.addresses import this_machine
from pyrun.protocol.calls import Call, Routed
from pyrun.protocol.job import STDIN_ALL
from pyrun.protocol.link import Link
from pyrun.protocol.record import Record
from pyrun.protocol.services import ReleasePort, ReservePort
from pyrun.protocol.settings import UniverseSettings

if TYPE_CHECKING:
    from pyrun.orted.tree.bootstrap import Bootstrap

LAST_WORDS = 4.0  # Seconds after the grace period: helpers get their SIGTERM only then.
_DISMISSAL = 10.0  # Seconds that the daemons below have to leave.


MakeLocalJob = Callable[[NodeServices[LocalJob], tree.Launch, Up, Scope], JobOnNode]


class Daemon:
    def __init__(
        self,
        name: str,
        shepherds: ShepherdPool,
        root: bool = False,
        *,
        make_local_job: MakeLocalJob = launched_by_head,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """A simulation gives stand-ins for the local jobs, and its own wall clock."""
        self.name = name
        self.root = root
        self.settings = UniverseSettings()
        self.window = tree.CLIENT_WINDOW if root else tree.OUTPUT_WINDOW
        self.exchange = Exchange(name, self._route, self._load_service)
        self.children = Children(self._from_child, self._lose_child)
        self.services = NodeServices[LocalJob](
            name, self.exchange, self.children, shepherds, self.window, clock
        )
        self.now = self.services.now
        self.bootstrap: Bootstrap | None = None
        self.leaving = False
        self._loop = asyncio.get_running_loop()
        self._make_local_job = make_local_job
        self._clock = clock
        self._jobs: dict[int, IsolatedJob] = {}  # Those with ranks here.
        self._relays: dict[int, JobRelay] = {}  # Those with ranks here or below.
        self._ports = Ports()
        self._loaded: set[str] = set()
        self._beating: asyncio.TimerHandle | None = None
        self._missed = 0
        self.exchange.handle(ReservePort, self._ports.serve)
        self.exchange.handle(ReleasePort, lambda request, _: self._forget(request.job))

    def info(self, address: str, slots: int | None = None) -> membership.NodeInfo:
        return membership.NodeInfo(
            self.name,
            self.services.cores,
            self.services.threads,
            address,
            os.getpid(),
            slots,
            this_machine(),
            self.services.quota,
        )

    # Life.

    def attach(self, parent: Link, settings: UniverseSettings) -> "asyncio.Future[str | None]":
        """Serve a parent. The result is why it was lost, or None if it sent us away."""
        self.parent, self.settings = parent, settings
        self.services.link_address = "" if self.root else parent.local_address
        self.services.pretend = settings.launcher == "local"
        self._detached: asyncio.Future[str | None] = self._loop.create_future()
        parent.on_message = self._from_parent
        parent.on_close = self._detach
        self._missed = 0
        self._beat()
        return self._detached

    def terminate(self, number: int = signal.SIGTERM, why: str = "") -> None:
        """A scheduler or a service manager wants us gone. Our jobs get their grace period."""
        if not self.leaving:  # Slurm sends SIGTERM twice at its time limit.
            self.leaving = True
            self.parent.send(membership.Leaving(self.name, self.now(), why))
            for local_job in self._jobs.values():
                local_job.stop(number)
            if not self._jobs:
                self._detach(None)
            elif not self.services.in_step:  # There, Slurm says how long ranks may take.
                self._loop.call_later(self._longest_grace() + LAST_WORDS, self._detach, None)

    def pass_on(self, number: int) -> None:
        """Slurm has sent us a signal, as the task of its step."""
        if self._beating:
            self.parent.send(membership.Signalled(int(number)))
        for local_job in self._jobs.values():
            local_job.signal_from_step(number)

    async def outlast_parent(self) -> None:
        """When Slurm ends a job, it kills the head as soon as the batch script has exited, which
        a shell does at once. The ranks still get their time to save, as they would under srun."""
        from pyrun.orted.node.batch_log import finish_log

        self.children.drop_all()
        if self._jobs:
            ending = [background(finish_log(each)) for each in self._jobs.values()]
            await asyncio.wait(ending, timeout=HOLD)
            if self.leaving:
                await asyncio.wait(ending, timeout=self._longest_grace() + LAST_WORDS)
            for task in ending:
                task.cancel()

    def _longest_grace(self) -> float:
        return max((local_job.launch.spec.grace for local_job in self._jobs.values()), default=0)

    def abandon_jobs(self) -> None:
        """Kill all ranks here, and forget all jobs: the head has given them up, or is gone."""
        if self._beating:
            self._beating.cancel()
        for job in [*self._jobs, *self._ports.held]:
            self._forget(job)
        self._relays.clear()
        self.exchange.lose()

    async def leave(self, for_good: bool) -> None:
        """End all that runs here. The daemons below leave too if `for_good`; else they choose."""
        self.abandon_jobs()
        if not for_good:
            self.children.drop_all()
        dismissed = self.children.dismiss(membership.Shutdown(), _DISMISSAL)
        await asyncio.gather(
            dismissed, self.services.shepherds.close(), *(do() for do in self.services.on_leave)
        )
        if self.bootstrap:
            await self.bootstrap.close()

    def _detach(self, reason: str | None) -> None:
        if not self._detached.done():
            self._detached.set_result(reason)

    def _beat(self) -> None:
        timeout = self.settings.heartbeat_timeout
        self._beating = self._loop.call_later(timeout / BEATS, self._beat)
        # Slurm suspends a job's daemons, but not a head outside the job. There a silent peer is
        # lost only if its host stops answering too, which the link itself finds out.
        patient = self.settings.launcher == "slurm"
        if not patient:
            self.children.check_pulses(timeout)
        if not self.root:
            self._missed = 0 if self.parent.heard or patient else self._missed + 1
            self.parent.heard = False
            self.parent.send(membership.Ping(self._clock()))
            if self._missed >= MISSED_BEATS:
                self.parent.abort("Nothing was heard from it.")

    def _set_clock(self, pong: membership.Pong) -> None:
        """The answer was given between our ping and now. A clock that fits that is left alone."""
        least, most = pong.answered - self._clock(), pong.answered - pong.sent
        self.services.clock_offset = min(max(self.services.clock_offset, least), most)

    # Messages.

    def _from_parent(self, message: Record) -> None:
        if isinstance(message, tree.Launch):
            self._launch(message)
        elif isinstance(message, tree.JobMessage):
            if relay := self._relay_for(message):
                relay.down(message)
                if isinstance(message, tree.Forget):
                    del self._relays[message.job]
                    self._forget(message.job)
        elif isinstance(message, Routed):
            self._route(message, came_down=True)
        elif isinstance(message, membership.Pong):
            self._set_clock(message)
        elif isinstance(message, membership.Shutdown):
            self._detach(None)

    def _from_child(self, child: Child, message: Record) -> None:
        if isinstance(message, tree.JobMessage):
            if relay := self._relay_for(message):
                relay.up(child, message)
        elif isinstance(message, Routed):
            self._route(message)
        elif isinstance(message, membership.Ping):
            child.send(membership.Pong(message.sent, self.now()))
        elif isinstance(message, membership.Leaving | membership.Signalled):
            self.parent.send(message)
        elif isinstance(message, membership.NodesLost):
            self.children.unroute(child, message.names)
            self._report_lost(message)
        elif self.bootstrap:
            self.bootstrap.receive(child, message)

    def _route(self, routed: Routed, came_down: bool = False) -> None:
        if routed.target == self.name:
            self._loop.call_soon(self.exchange.receive, routed)  # Never into our own caller.
        elif child := self.children.routes.get(routed.target):
            child.send(routed)
        elif not came_down:
            self.parent.send(routed)
        elif isinstance(call := routed.message, Call) and call.id:
            self._route(Routed(routed.target, routed.source, unreachable(call.id, routed.target)))

    def _lose_child(self, child: Child, reason: str) -> None:
        log(f"Lost {child.name}. {reason}")
        if not (self.bootstrap and self.bootstrap.lose(child, reason)):
            self._report_lost(membership.NodesLost(list(child.names), reason, self.now()))
        for relay in list(self._relays.values()):
            relay.drop(child)

    def _report_lost(self, lost: membership.NodesLost) -> None:
        self.parent.send(lost)
        self.exchange.lose(set(lost.names))

    def _load_service(self, name: str) -> None:
        if name not in self._loaded:
            _install_service(name, self.services)
            self._loaded.add(name)

    # Jobs.

    def _launch(self, launch: tree.Launch) -> None:
        relay = self._relays[launch.job] = JobRelay(launch, self.name, self.now, self.parent.send)
        relay.scope.run(self._spread, launch, relay)

    def _spread(self, launch: tree.Launch, relay: JobRelay) -> None:
        members: list[Member] = list(self.children.with_ranks(launch.map))
        broadcast(members, launch)
        for child in members:
            relay.add(child)
        local_job = None
        if launch.map.index_of(self.name) is not None:
            launch = self._ports.complete(launch)
            local_job = IsolatedJob(launch, self.name, self.now, relay)
            members.append(local_job)
        stdin = launch.spec.stdin
        readers = members if stdin == STDIN_ALL else []
        if 0 <= stdin < launch.map.size:
            reader = self.children.routes.get(host := launch.map.host_of(stdin))
            readers = [
                each for each in members if each is (local_job if host == self.name else reader)
            ]
        relay.open(members, readers, self.window)
        if local_job:
            relay.add(local_job)
            self._jobs[launch.job] = local_job
            local_job.start(partial(self._make_local_job, self.services, launch))
            if self.leaving:
                local_job.stop(signal.SIGTERM)
        elif not members:  # Its nodes were lost while the launch was on its way.
            relay.down(launch)

    def _relay_for(self, message: tree.JobMessage) -> JobRelay | None:
        relay = self._relays.get(message.job)
        return relay if relay and relay.attempt == message.attempt else None

    def _forget(self, job: int) -> None:
        if local_job := self._jobs.pop(job, None):
            local_job.send(tree.Forget(job, local_job.launch.attempt))
        self._ports.release(job)
        if self.leaving and not self._jobs:
            self._detach(None)


def _install_service(name: str, node: NodeServices[LocalJob]) -> None:
    """Serve the calls of one protocol module. Each is loaded at its first call."""
    if name == "check":
        from pyrun.orted.diagnose.check import service as check

        check.install(node)
    elif name == "consoles":
        from pyrun.orted.diagnose.consoles import service as consoles

        consoles.install(node)
    elif name == "pmix":
        from pyrun.orted.wireup.pmix import dialect as pmix

        pmix.install(node)
    elif name == "rank":
        from pyrun.orted.wireup.python import dialect as rank

        rank.install(node)
    elif name == "ship":
        from pyrun.orted.node import results

        results.install(node.exchange)
    elif name == "stacks":
        from pyrun.orted.diagnose.stacks import service as stacks

        stacks.install(node)
    elif name == "status":
        from pyrun.orted.diagnose import usage

        usage.install(node)
    elif name == "survey":
        from pyrun.orted.node import survey

        survey.install(node.name, node.exchange, node.children)
