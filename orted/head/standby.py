"""A head that stands by: it serves one plain run after another, and leaves when none comes.

A run has the universe to itself, so it finds what a new one would offer. Whatever could make it
find something else, such as a lost node or an entry in the registry, ends the standby instead.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from pyrun.orted import running
from pyrun.orted.early import EarlyShepherd
from pyrun.orted.head.events import Event, JobRemoved, NodeChanged
from pyrun.orted.head.gate import Gate
from pyrun.orted.head.head import Head
from pyrun.orted.head.main import new_head, serve
from pyrun.orted.head.membership import NodeState
from pyrun.orted.inside.descendants import stat_of
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol.client import Create
from pyrun.protocol.errors import ProtocolError, PyrunError
from pyrun.protocol.link import Link, StreamLink, attach
from pyrun.protocol.notices import Notice
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record
from pyrun.protocol.standby import Take, Taken
from pyrun.protocol.status import Measure

ROLL_CALL = 2.0  # Seconds in which every node must answer, before a run is let in.
_ASK_SLURM = 30.0  # Seconds between questions: sites frown on more.
_LOOK_AT_SCRIPT = 1.0
_KEEPING_STATE = {"registry", "names"}  # Services in which a job can leave something behind.


class Terms(NamedTuple):
    create: Create
    place: str  # The name under which runs look for it,
    listener: int  # and the socket that has that name.
    batch_script: int | None  # The process that it must not outlive, if any.


def main(descriptor: int, shepherd: EarlyShepherd, terms: Terms) -> NoReturn:
    """The first run is at the other end of the socket."""
    running.run(_serve(socket.socket(fileno=descriptor), shepherd, terms), b"pyrun-head")


async def _serve(connection: socket.socket, shepherd: EarlyShepherd, terms: Terms) -> None:
    process = new_head(terms.create, ShepherdPool(shepherd))
    standby, first = Standby(process.head, terms.batch_script), StreamLink("the client")
    standby.receive(first)
    await attach(first, connection)
    gate = Gate(terms.create.replace(name=terms.place), standby.receive)
    Acceptor(socket.socket(fileno=terms.listener), gate.receive)

    def tell(message: Record) -> None:
        if isinstance(message, Notice):
            standby.notices.append(message.text)
        first.send(message)

    if await standby.first_run:
        await serve(process, tell)
    else:
        await process.root.leave(for_good=True)


class Standby:
    def __init__(self, head: Head, batch_script: int | None) -> None:
        self.notices: list[str] = []
        self._loop = asyncio.get_running_loop()
        self.first_run: asyncio.Future[bool] = self._loop.create_future()  # Whether it has come.
        self._head = head
        self._batch_script = batch_script
        self._run: Link | None = None
        self._seconds = 0.0
        self._grown = False  # A job has spawned on further hosts.
        self._waiting: asyncio.Task[None] | None = None  # For the next run.
        head.events.subscribe(self._hear)
        start_more = head.nodes.start_more

        async def grow(hosts: list[Host]) -> None:
            assert start_more
            self._grown = True
            await start_more(hosts)

        head.nodes.start_more = grow

    def receive(self, link: Link) -> None:
        def take(message: Record) -> None:
            if not isinstance(message, Take):
                raise ProtocolError("A run must first take the daemons.")
            if not self.first_run.done():
                self._let_in(link, message)
                self.first_run.set_result(True)
            elif self._waiting and not self._head.drivers:
                self._waiting.cancel()
                self._run, self._waiting = link, None
                running.background(self._check_and_let_in(link, message))
            else:
                link.close()

        def gone(_reason: str) -> None:
            if not self.first_run.done():
                self.first_run.set_result(False)

        link.on_message, link.on_close = take, gone

    async def _check_and_let_in(self, link: Link, take: Take) -> None:
        """A node may have gone without a word, and its silence would be noticed too late."""
        head = self._head
        others = [name for name in head.nodes.up if name != head.nodes.root]
        try:
            async with asyncio.timeout(ROLL_CALL):
                await asyncio.gather(*(head.exchange.ask(name, Measure(False)) for name in others))
        except (TimeoutError, PyrunError):
            head.stop()
        if not self._is_as_new():
            link.close()
            head.stop()
        elif link.closed:
            self._run = None
            self._settle()
        else:
            head.events.job_numbers = itertools.count(1)
            link.send(Taken(head.create.name, os.getpid(), self.notices))
            self._let_in(link, take)

    def _let_in(self, link: Link, take: Take) -> None:
        self._run, self._seconds = link, take.seconds
        self._head.add_client(link)
        end_its_jobs = link.on_close

        def gone(reason: str) -> None:
            end_its_jobs(reason)
            self._run = None
            self._settle()

        link.on_close = gone

    def _hear(self, event: Event) -> None:
        if isinstance(event, JobRemoved) or (isinstance(event, NodeChanged) and not event.info):
            self._loop.call_soon(self._settle)

    def _settle(self) -> None:
        """Once a run and its job are over: wait for the next, or leave."""
        if self._run or self._head.drivers:
            return
        if not self._is_as_new():
            self._head.stop()
        elif not self._waiting:
            self._waiting = running.background(self._wait())

    def _is_as_new(self) -> bool:
        head, nodes = self._head, self._head.nodes
        return (
            nodes.opened
            and not (head.stopping.is_set() or nodes.lost or nodes.survey_error or self._grown)
            and all(nodes.state(name) is NodeState.READY for name in nodes.up)
            and head.services.isdisjoint(_KEEPING_STATE)
        )

    async def _wait(self) -> None:
        try:
            async with asyncio.timeout(self._seconds):
                await self._until_allocation_ends()
        except TimeoutError:
            pass
        self._waiting = None
        if not self._head.drivers:  # Somebody has named this universe with --universe.
            self._head.stop()

    async def _until_allocation_ends(self) -> None:
        """Daemons in a step are ended by Slurm, and their loss ends us. Others are not."""
        job = os.environ.get("SLURM_JOB_ID")
        if script := self._batch_script:
            await _while(lambda: stat_of(script)[:1] not in ([], [b"Z"]), _LOOK_AT_SCRIPT)
        elif job and self._head.nodes.settings.launcher != "slurm":
            await _while(lambda: _slurm_runs(job), _ASK_SLURM)
        else:
            await self._head.stopping.wait()


async def _while(holds: Callable[[], bool], interval: float) -> None:
    await asyncio.sleep(interval)
    while await in_thread(holds):
        await asyncio.sleep(interval)


def _slurm_runs(job: str) -> bool:
    from pyrun.orted.head.slurm import job_state

    state = job_state(job)
    return state is not None and not state.ending
