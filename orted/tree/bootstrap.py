"""Gathering the daemons below one daemon, and admitting those that come later.

A daemon that is given hosts splits them into runs, and adopts the first of each run, which gathers
the rest of it in the same way. When all have come or been given up on, it sends one Joined up.

Over ssh each daemon starts its own children. Under Slurm the head starts them all with the same
command, so all come to the head first, which redirects each once its parent is listening.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pyrun.orted import snapshot
from pyrun.orted.launchers import LAUNCHERS, LaunchRequest
from pyrun.orted.running import background
from pyrun.orted.tree.children import Child, Children
from pyrun.orted.tree.listener import Listener
from pyrun.orted.tree.remote import Remote, daemon_argv
from pyrun.protocol import membership
from pyrun.protocol.calls import Refusal
from pyrun.protocol.contact import Contact
from pyrun.protocol.errors import AlreadyExistsError, NotFoundError
from pyrun.protocol.link import Link
from pyrun.protocol.membership import Adopt, Joined, NodeInfo, Redirect, StartFailure
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings
from pyrun.protocol.version import PROTOCOL, RELEASE

_SETTLE = 2.0  # After one failure, seconds to wait for the next, so that all are told together.
_PROGRESS = 0.5
_SHARE_OF_TIME = 0.9  # A child must report on its subtree before we give up on the child.
_EXIT = 2.0  # For ssh or srun to follow its daemons.


class TreeNode(Protocol):
    """The daemon that gathers."""

    @property
    def name(self) -> str: ...
    @property
    def root(self) -> bool: ...
    @property
    def leaving(self) -> bool: ...
    @property
    def parent(self) -> Link: ...
    @property
    def children(self) -> Children: ...


class Bootstrap:
    def __init__(self, daemon: TreeNode, listener: Listener, terms: Adopt) -> None:
        """`terms` are those of our own adoption, which we pass on."""
        self._daemon = daemon
        self._listener = listener
        self.terms = terms
        self.open_to_all = False  # At the head: any daemon that has the key may join.
        self.on_client: Callable[[Link, Record], None] = lambda link, _: link.close()
        self._loop = asyncio.get_running_loop()
        self._contact: asyncio.Future[Contact] = self._loop.create_future()
        self._deadline = self._loop.time() + terms.time_left
        self._expected: dict[str, Sequence[Host]] = {}  # Children to come, with those below each.
        self._gathering: dict[Child, Sequence[Host]] = {}  # Children that have yet to report.
        self._deeper: dict[str, Link | Redirect | None] = {}  # At the head, under Slurm.
        self._remotes: dict[Remote, asyncio.Task[None]] = {}
        self._nodes: list[NodeInfo] = []
        self._failures: list[StartFailure] = []
        self._complete: asyncio.Future[None] = self._loop.create_future()
        self._patience: asyncio.Timeout | None = None  # Of `gather`.
        self._arrivals = 0
        self._reported = False
        self._newcomers: set[str] | None = None  # Those that `extend` is gathering.

    def open(self, key: str) -> Contact:
        contact = Contact(self.terms.universe, self._listener.addresses, self._listener.port, key)
        self._listener.open(key, self._visit)
        self._contact.set_result(contact)
        return contact

    def start(self) -> None:
        """Start the daemons that are ours to start. They need no key until they are running."""
        hosts, settings = self.terms.below, self.terms.settings
        if not hosts:
            return
        assert settings.launcher and settings.fanout
        runs = membership.split(hosts, settings.fanout)
        self._expected = {run[0].name: run[1:] for run in runs}
        launcher = LAUNCHERS.get(settings.launcher)
        if not launcher.all_at_once:
            hosts = [run[0] for run in runs]
        elif self._daemon.root:
            self._deeper = {host.name: None for run in runs for host in run[1:]}
        else:
            where = Redirect(self._listener.addresses, self._listener.port)
            self._daemon.parent.send(membership.Listening(list(self._expected), where))
            return
        request = LaunchRequest(
            hosts, settings, os.environ, self.open_to_all or settings.best_effort
        )
        for command in launcher.commands(request, daemon_argv(settings)):
            remote = Remote(command, self._start_data, self._remotes)
            self._remotes[remote] = background(self._run(remote))

    async def gather(self) -> Joined:
        """Wait for the subtree."""
        self._ticking = self._loop.call_later(_PROGRESS, self._report_progress)
        try:
            async with asyncio.timeout_at(self._deadline) as self._patience:
                self._review()
                await self._complete
        except TimeoutError:
            if self._patience and self._patience.when() == self._deadline:
                self._give_up([*self._expected, *(child.name for child in self._gathering)])
        finally:
            self._ticking.cancel()
        self._reported = True
        for remote in self._remotes:
            remote.relaying = not self._failures
        return Joined(self._nodes, self._failures)

    async def extend(self, hosts: list[Host], settings: UniverseSettings) -> Joined:
        """Start and gather further daemons, while those that are in go on working."""
        self.terms = self.terms.replace(below=hosts, settings=settings)
        self._deadline = self._loop.time() + settings.start_timeout
        self._newcomers = {host.name for host in hosts}
        self._nodes, self._failures, self._gathering = [], [], {}
        self._complete, self._patience, self._reported = self._loop.create_future(), None, False
        try:
            self.start()
            joined = await self.gather()
        finally:
            self._newcomers, self._failures, self._reported = None, [], True
        present = self._daemon.children.routes
        missing = {host.name for host in hosts} - present.keys()
        for remote in list(self._remotes):
            remote.relaying = True
            if missing.issuperset(remote.command.hosts):
                self._remotes.pop(remote).cancel()
        return joined.replace(nodes=[node for node in joined.nodes if node.name in present])

    async def until_commands_end(self) -> None:
        """Return when every ssh or srun of ours has ended."""
        await asyncio.wait(self._remotes.values())

    async def close(self) -> None:
        """After the daemons below have been dismissed: nothing that we started is left."""
        self._listener.close()
        for remote in self._remotes:
            remote.relaying = False
        tasks = list(self._remotes.values())
        if tasks and self._reported and not self._failures:
            await asyncio.wait(tasks, timeout=_EXIT)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _review(self) -> None:
        """A daemon has come, reported or failed."""
        if not self._patience or self._complete.done():
            return
        if not self._expected and not self._gathering:
            self._complete.set_result(None)
        elif self._failures and not self.terms.settings.best_effort:
            self._patience.reschedule(min(self._deadline, self._loop.time() + _SETTLE))

    def _is_gathering(self, name: str) -> bool:
        """Whether what becomes of this daemon is part of a start that is still going on."""
        return not self._reported and (self._newcomers is None or name in self._newcomers)

    def _report_progress(self) -> None:
        self._ticking = self._loop.call_later(_PROGRESS, self._report_progress)
        self._daemon.parent.send(membership.Progress(self._arrivals))
        self._arrivals = 0

    # From the daemon.

    def receive(self, child: Child, message: Record) -> None:
        if isinstance(message, Joined):
            self._daemon.children.route(child, (node.name for node in message.nodes))
            if self._gathering.pop(child, None) is None or self._reported:
                self._daemon.parent.send(message)
            else:
                self._nodes += message.nodes
                self._failures += message.failures
                self._review()
        elif isinstance(message, membership.Progress):
            self._arrivals += message.count
        elif isinstance(message, membership.Listening):
            if self._daemon.root:
                for name in message.names:
                    self._introduce(name, message.where)
            else:
                self._daemon.parent.send(message)

    def lose(self, child: Child, reason: str) -> bool:
        """Returns whether the loss is only a failure to start, which the head need not hear of."""
        if not self._is_gathering(child.name):
            for remote, task in self._remotes.items():
                if remote.command.hosts == [child.name] and not self.open_to_all:
                    task.cancel()  # To a host that is cut off, ssh would wait for minutes.
            return False
        self._gathering.pop(child, None)
        self._failures.append(StartFailure([child.name], "lost", "", reason))
        self._review()
        return True

    # Starting.

    async def _start_data(self) -> dict[str, Any]:
        contact = await asyncio.shield(self._contact)
        return {
            "contact": contact._values(),
            "hello": [PROTOCOL, RELEASE],
            # The same interpreter must find pyrun as we did, with no variable to tell it.
            "path": [] if self.terms.settings.remote_python else sys.path,
            "time_left": self._time_left(),
            "resident": snapshot.wanted,
        }

    def _time_left(self) -> float:
        return max(self._deadline - self._loop.time(), 0) * _SHARE_OF_TIME

    async def _run(self, remote: Remote) -> None:
        await remote.run()
        # A daemon's lifeline is its link: for those that are in, this is no news.
        self._give_up([h for h in remote.command.hosts if h in self._expected or h in self._deeper])

    def _give_up(self, names: list[str]) -> None:
        if self._reported or not names:
            return
        address = self._contact.result().where() if self._contact.done() else ""
        missing = set(names)
        for remote in self._remotes:
            if hosts := [host for host in remote.command.hosts if host in missing]:
                missing.difference_update(hosts)
                self._failures.append(remote.failure(hosts, address))
        if missing:  # The head started them, and sent them on to us.
            self._failures.append(StartFailure(sorted(missing), "connect", "", "", True, address))
        for name in names:
            below = [host.name for host in self._expected.pop(name, ())]
            if below and not self._deeper:
                self._failures.append(StartFailure(below, "parent", "", ""))
        self._review()

    # Admitting.

    def _visit(self, link: Link, first: Record) -> None:
        if not isinstance(first, membership.Join):
            self.on_client(link, first)
            return
        name, daemon = first.name, self._daemon
        link.on_message = lambda _: link.close()
        if name in self._deeper:
            self._introduce(name, link)
        elif name in self._expected:
            below = self._expected.pop(name)
            self._gathering[self._adopt(name, link, below)] = below
            self._arrivals += 1
            self._review()
        elif name in daemon.children.routes or name == daemon.name:
            taken = AlreadyExistsError(
                f"The universe has a node called {name} already.", "Give this one another name."
            )
            _turn_away(link, Refusal.of(taken))
        elif self.open_to_all and name and not self._is_gathering(name) and not daemon.leaving:
            self._adopt(name, link, [])
        else:
            _turn_away(link, Refusal.of(NotFoundError(f"No daemon called {name} is expected.")))

    def _adopt(self, name: str, link: Link, below: Sequence[Host]) -> Child:
        child = self._daemon.children.add(name, link)
        child.send(self.terms.replace(below=list(below), time_left=self._time_left()))
        return child

    def _introduce(self, name: str, half: Link | Redirect) -> None:
        """A daemon has come, or its parent is listening: with both, send it on."""
        other = self._deeper.get(name)
        if isinstance(half, Link) and isinstance(other, Redirect):
            _turn_away(half, other)
        elif isinstance(half, Redirect) and isinstance(other, Link):
            _turn_away(other, half)
        else:
            self._deeper[name] = half
            return
        del self._deeper[name]


def _turn_away(link: Link, answer: Record) -> None:
    link.send(answer)
    link.close()
