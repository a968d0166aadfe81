"""The node daemon: it runs its own node's part of each job, and relays for the daemons below it.

The one in the head's process is the root of the tree, and is like any other, but that its parent
is at the end of a MemoryLink. If the head's host is to run no ranks, its name is in no map.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from pyrun.mappers.machine import count_cpus
from pyrun.mappers.slurm_step import in_step
from pyrun.orted.node.environment import NodeContext
from pyrun.orted.node.local_job import LocalJob
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.node.signal_relay import HOLD
from pyrun.orted.running import log
from pyrun.orted.tree.broadcast import broadcast
from pyrun.orted.tree.children import BEATS, MISSED_BEATS, Child, Children
from pyrun.orted.tree.exchange import Exchange, Incoming, unreachable
from pyrun.orted.tree.reduce import Member, Reduction
from pyrun.protocol import membership, tree
from pyrun.protocol.addresses import this_machine
from pyrun.protocol.calls import Call, Routed
from pyrun.protocol.job import STDIN_ALL, portable
from pyrun.protocol.link import Link
from pyrun.protocol.record import Record
from pyrun.protocol.services import Port, ReleasePort, ReservePort
from pyrun.protocol.settings import UniverseSettings

if TYPE_CHECKING:
    from pyrun.orted.tree.bootstrap import Bootstrap

# The module that serves the calls of each protocol module. Its `install(daemon)` is called at the
# first of them, so that a job pays only for what it uses.
SERVICES = {
    "check": "pyrun.orted.diagnose.check.service",
    "pmix": "pyrun.orted.wireup.pmix.server",
    "rank": "pyrun.orted.wireup.python.dialect",
    "stacks": "pyrun.orted.diagnose.stacks.service",
    "status": "pyrun.orted.diagnose.usage",
    "survey": "pyrun.orted.node.survey",
}
LAST_WORDS = 4.0  # Seconds after the grace period: helpers get their SIGTERM only then.
_DISMISSAL = 10.0  # Seconds that the daemons below have to leave.


class Daemon:
    make_local_job = LocalJob

    def __init__(self, name: str, shepherds: ShepherdPool, root: bool = False) -> None:
        self.name = name
        self.root = root
        self.shepherds = shepherds
        self.settings = UniverseSettings()
        self.window = tree.CLIENT_WINDOW if root else tree.OUTPUT_WINDOW
        self.cores, self.threads = count_cpus()
        self.clock_offset = 0.0  # From this host's clock to the head's.
        self.exchange = Exchange(name, self._route, self._load_service)
        self.children = Children(self._from_child, self._lose_child)
        self.local_jobs: dict[int, LocalJob] = {}
        self.bootstrap: Bootstrap | None = None
        self.on_leave: list[Callable[[], Awaitable[object]]] = []  # Awaited before we exit.
        self.leaving = False
        self.in_step = in_step(os.environ)  # Of a Slurm job.
        self.step_variables: dict[str, str | None] = {}
        self._loop = asyncio.get_running_loop()
        self._environ = {portable(name): portable(value) for name, value in os.environb.items()}
        self._reductions: dict[int, Reduction] = {}
        self._ports: dict[int, socket.socket] = {}
        self._services: set[str] = set()
        self._beating: asyncio.TimerHandle | None = None
        self._missed = 0
        self.exchange.handle(ReservePort, self._reserve_port)
        self.exchange.handle(ReleasePort, lambda request, _: self._forget(request.job))

    def now(self) -> float:
        return time.time() + self.clock_offset

    def context_for(self, launch: tree.Launch) -> NodeContext:
        others = (
            local_job for local_job in self.local_jobs.values() if local_job.job != launch.job
        )
        return NodeContext(
            self.name,
            self.cores,
            self.threads,
            self._environ,
            launch.spec.host == os.uname().nodename,
            self.settings.launcher == "local",
            sum(len(local_job.ranks) for local_job in others if not local_job.ended),
            self.step_variables,
        )

    def info(self, address: str, slots: int | None = None) -> membership.NodeInfo:
        return membership.NodeInfo(
            self.name, self.cores, self.threads, address, os.getpid(), slots, this_machine()
        )

    # Life.

    def attach(self, parent: Link, settings: UniverseSettings) -> "asyncio.Future[str | None]":
        """Serve a parent. The result is why it was lost, or None if it sent us away."""
        self.parent, self.settings = parent, settings
        self._detached: asyncio.Future[str | None] = self._loop.create_future()
        parent.on_message = self._from_parent
        parent.on_close = self._detach
        self._missed = 0
        self._beat()
        return self._detached

    def terminate(self) -> None:
        """A scheduler or a service manager wants us gone: the head fails our jobs, which end well."""
        if not self.leaving:  # Slurm sends SIGTERM twice at its time limit.
            self.leaving = True
            self.parent.send(membership.Leaving(self.name, self.now()))
            for local_job in self.local_jobs.values():
                local_job.stop(signal.SIGTERM)
            if not self.local_jobs:
                self._detach(None)
            elif not self.in_step:  # There, Slurm and the head say how long ranks may take.
                self._loop.call_later(self._longest_grace() + LAST_WORDS, self._detach, None)

    def pass_on(self, number: int) -> None:
        """Slurm has sent us a signal, as the task of its step."""
        for local_job in self.local_jobs.values():
            local_job.signal_from_step(number)

    async def outlast_parent(self) -> None:
        """When Slurm ends a job, it kills the head as soon as the batch script has exited, which
        a shell does at once. The ranks still get their time to save, as they would under srun."""
        self.children.drop_all()
        await asyncio.sleep(HOLD if self.local_jobs else 0)
        if self.leaving:
            for job, reduction in self._reductions.items():
                reduction.down(tree.Credit(job, reduction.attempt, 1 << 62))  # Or ranks block.
            deadline = self._loop.time() + self._longest_grace()
            while self._loop.time() < deadline and not all(
                p.ended for p in self.local_jobs.values()
            ):
                await asyncio.sleep(HOLD / 4)

    def _longest_grace(self) -> float:
        return max(
            (local_job.launch.spec.grace for local_job in self.local_jobs.values()), default=0
        )

    def abandon_jobs(self) -> None:
        """Kill all ranks here, and forget all jobs: the head has given them up, or is gone."""
        if self._beating:
            self._beating.cancel()
        for job in [*self.local_jobs, *self._ports]:
            self._forget(job)
        self._reductions.clear()
        self.exchange.lose()

    async def leave(self, for_good: bool) -> None:
        """End all that runs here. The daemons below leave too if `for_good`; else they choose."""
        self.abandon_jobs()
        if not for_good:
            self.children.drop_all()
        dismissed = self.children.dismiss(membership.Shutdown(), _DISMISSAL)
        await asyncio.gather(dismissed, self.shepherds.close(), *(do() for do in self.on_leave))
        if self.bootstrap:
            await self.bootstrap.close()

    def _detach(self, reason: str | None) -> None:
        if not self._detached.done():
            self._detached.set_result(reason)

    def _beat(self) -> None:
        timeout = self.settings.heartbeat_timeout
        self._beating = self._loop.call_later(timeout / BEATS, self._beat)
        self.children.check_pulses(timeout)
        if not self.root:
            self._missed = 0 if self.parent.heard else self._missed + 1
            self.parent.heard = False
            self.parent.send(membership.Ping(time.time()))
            if self._missed >= MISSED_BEATS:
                self.parent.abort("Nothing was heard from it.")

    def _set_clock(self, pong: membership.Pong) -> None:
        """The answer was given between our ping and now. A clock that fits that is left alone."""
        least, most = pong.answered - time.time(), pong.answered - pong.sent
        self.clock_offset = min(max(self.clock_offset, least), most)

    # Messages.

    def _from_parent(self, message: Record) -> None:
        if isinstance(message, tree.Launch):
            self._launch(message)
        elif isinstance(message, tree.JobMessage):
            if reduction := self._reduction_for(message):
                reduction.down(message)
                if isinstance(message, tree.Forget):
                    del self._reductions[message.job]
                    self._forget(message.job)
        elif isinstance(message, Routed):
            self._route(message, came_down=True)
        elif isinstance(message, membership.Pong):
            self._set_clock(message)
        elif isinstance(message, membership.Shutdown):
            self._detach(None)

    def _from_child(self, child: Child, message: Record) -> None:
        if isinstance(message, tree.JobMessage):
            if reduction := self._reduction_for(message):
                reduction.up(child, message)
        elif isinstance(message, Routed):
            self._route(message)
        elif isinstance(message, membership.Ping):
            child.send(membership.Pong(message.sent, self.now()))
        elif isinstance(message, membership.Leaving):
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
        for reduction in list(self._reductions.values()):
            reduction.drop(child)

    def _report_lost(self, lost: membership.NodesLost) -> None:
        self.parent.send(lost)
        self.exchange.lose(set(lost.names))

    def _load_service(self, name: str) -> None:
        if name in SERVICES and name not in self._services:
            self._services.add(name)
            __import__(SERVICES[name])
            sys.modules[SERVICES[name]].install(self)

    # Jobs.

    def _launch(self, launch: tree.Launch) -> None:
        job, stdin = launch.job, launch.spec.stdin
        members: list[Member] = list(self.children.with_ranks(launch.map))
        broadcast(members, launch)
        local_job = None
        if launch.map.index_of(self.name) is not None:
            local_job = self.local_jobs[job] = self.make_local_job(
                self, launch, partial(self._from_local_job, job)
            )
            members.append(local_job)
        readers = members if stdin == STDIN_ALL else []
        if 0 <= stdin < launch.map.size:
            reader = self.children.routes.get(host := launch.map.host_of(stdin))
            readers = [
                each for each in members if each is (local_job if host == self.name else reader)
            ]
        reduction = self._reductions[job] = Reduction(
            job, launch.attempt, members, readers, self.parent.send, self.window
        )
        if local_job:
            local_job.start()
            if self.leaving:
                local_job.stop(signal.SIGTERM)
        elif not members:  # Its nodes were lost while the launch was on its way.
            reduction.down(launch)

    def _reduction_for(self, message: tree.JobMessage) -> Reduction | None:
        reduction = self._reductions.get(message.job)
        return reduction if reduction and reduction.attempt == message.attempt else None

    def _from_local_job(self, job: int, message: Record) -> None:
        if (
            isinstance(message, tree.JobMessage)
            and job in self.local_jobs
            and job in self._reductions
        ):
            self._reductions[job].up(self.local_jobs[job], message)

    def _forget(self, job: int) -> None:
        if local_job := self.local_jobs.pop(job, None):
            local_job.send(tree.Forget(job, local_job.launch.attempt))
        if port := self._ports.pop(job, None):
            port.close()
        if self.leaving and not self.local_jobs:
            self._detach(None)

    def _reserve_port(self, request: ReservePort, call: Incoming) -> None:
        """Bound but not listening: the kernel gives the port to nobody else, yet a rank that sets
        SO_REUSEADDR, as servers do, can listen on it."""
        if earlier := self._ports.pop(request.job, None):
            earlier.close()
        holder = self._ports[request.job] = socket.socket()
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        call.reply(Port(holder.getsockname()[1]))
