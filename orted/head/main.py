"""A head's process, from its creator's first message until nothing of the universe is left."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, NoReturn

from pyrun.orted import running
from pyrun.orted.early import EarlyShepherd
from pyrun.orted.head.gate import Gate
from pyrun.orted.head.head import NO_NODE, Head, head_of
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.system.this_host import is_this_host
from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol import local
from pyrun.protocol.calls import Refusal
from pyrun.protocol.client import Create, Ready, Submit
from pyrun.protocol.errors import ProtocolError, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import Link, StreamLink, attach
from pyrun.protocol.notices import Notice
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record

_TO_READ = JobSpec.grace  # Seconds that a slow client has for the rest of its output.


def main(descriptor: int, shepherd: EarlyShepherd) -> NoReturn:
    """Be the head for the client at the other end of a socket."""
    running.run(_serve_creator(socket.socket(fileno=descriptor), shepherd), b"pyrun-head")


class Process(NamedTuple):
    """What a head's process holds."""

    head: Head
    root: Daemon
    notice: str  # For its creator.


async def _serve_creator(connection: socket.socket, shepherd: EarlyShepherd) -> None:
    shepherds = ShepherdPool(shepherd)
    link = StreamLink("the client")
    life: asyncio.Future[Callable[[], Awaitable[None]]] = asyncio.get_running_loop().create_future()

    def create(message: Record) -> None:
        if isinstance(message, Create):
            process = new_head(message, shepherds)
            process.head.add_client(link, creator=True)
            life.set_result(partial(serve, process, link.send))
        else:
            link.on_message = partial(become_copy, message)

    def become_copy(meet: Record, submit: Record) -> None:
        from pyrun.orted.head.copies.main import new_copy
        from pyrun.protocol.copies import Meet

        if not (isinstance(meet, Meet) and isinstance(submit, Submit)):
            raise ProtocolError("The first message to a new head must create it.")
        life.set_result(new_copy(meet, submit, link, shepherds).run)

    link.on_message = create
    link.on_close = lambda _: life.set_result(shepherds.close)
    await attach(link, connection)
    await (await life)()


def new_head(create: Create, shepherds: ShepherdPool, hosts_ranks: bool = True) -> Process:
    """With no hosts named, this one is the only node, unless it is to have no ranks."""
    if create.hosts:
        pretend = create.settings.launcher == "local"
        name = None if pretend else next((h.name for h in create.hosts if is_this_host(h)), None)
    else:
        name = os.uname().nodename if hosts_ranks else None
    notice = ""
    if name and create.hosts and "SLURM_JOB_ID" in os.environ:
        from pyrun.orted.head.slurm import own_host_needs_step

        if (answer := own_host_needs_step(create, name)) is True:
            name, create = None, create.replace(settings=create.settings.replace(launcher="slurm"))
        notice = answer if isinstance(answer, str) else ""
    root = Daemon(name or NO_NODE, shepherds, root=True)
    head = head_of(root, create)

    async def start_more(hosts: list[Host]) -> None:
        from pyrun.orted.head.startup import add_daemons

        await add_daemons(head, root, hosts)

    head.nodes.start_more = start_more
    return Process(head, root, notice)


async def serve(process: Process, tell: Callable[[Record], None]) -> None:
    """Start the universe, `tell` how that goes, and run it until it is stopped."""
    head, root, notice = process
    create = head.create
    running.log.enabled = create.detached
    # The head of one job has a session of its own: SIGINT can only be a scheduler's, for the ranks.
    running.on_termination(head.stop, create.resident)
    if notice:
        tell(Notice(notice))
    try:
        if create.journal:
            await head.detached_jobs().restore()
        gate = Gate(create, head.add_client)
        Acceptor(local.listen("head", create.name), gate.receive)
        nodes = [] if root.name == NO_NODE else [root.info("")]
        others = [host for host in head.nodes.names.hosts if host.name != root.name]
        if others or create.contact_file:
            from pyrun.orted.head.startup import start_daemons

            nodes += await start_daemons(head, root, others, tell)
        elif create.settings.launcher:
            from pyrun.orted.launchers import LAUNCHERS

            LAUNCHERS.get(create.settings.launcher)  # None is needed, but a wrong name is refused.
        if not head.stopping.is_set():
            tell(Ready())
            head.nodes.open(nodes)
            await _until_stopped(head)
        await head.end_jobs("Its universe was stopped.")
    except PyrunError as error:
        tell(Ready(Refusal.of(error)))
    finally:
        head.stop()
        await head.close_journals()
        await root.leave(for_good=True)
        await _flush_clients(list(head.client_links))
    if head.failure:
        raise head.failure


async def _until_stopped(head: Head) -> None:
    if not (node_range := head.create.node_range):
        await head.stopping.wait()
        return
    from pyrun.orted.head.job.elastic import regain_hosts

    regaining = running.background(regain_hosts(head.nodes, node_range[1]))
    await head.stopping.wait()
    regaining.cancel()


async def _flush_clients(links: list[Link]) -> None:
    """Let the clients take their output and results, unless they have stalled."""
    for link in links:
        link.close()
    if links:
        await asyncio.wait([running.background(link.flushed()) for link in links], timeout=_TO_READ)
