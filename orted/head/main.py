"""A head's process, from its creator's first message until nothing of the universe is left."""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from pyrun.orted import running
from pyrun.orted.early import EarlyShepherd
from pyrun.orted.head.gate import Gate
from pyrun.orted.head.head import Head
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.system.this_host import is_this_host
from pyrun.orted.tree.accept import Acceptor
from pyrun.protocol import local
from pyrun.protocol.calls import Refusal
from pyrun.protocol.client import Create, Ready
from pyrun.protocol.errors import ProtocolError, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.link import Link, MemoryLink, StreamLink, attach
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record

NO_NODE = "(head)"  # The name of the head's own daemon, if its host is to run no ranks.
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
    created: asyncio.Future[Process | None] = asyncio.get_running_loop().create_future()

    def create(message: Record) -> None:
        if not isinstance(message, Create):
            raise ProtocolError("The first message to a new head must create it.")
        process = new_head(message, shepherds)
        process.head.add_client(link, creator=True)
        created.set_result(process)

    link.on_message = create
    link.on_close = lambda _: created.set_result(None)
    await attach(link, connection)
    if process := await created:
        await serve(process, link.send)
    else:
        await shepherds.close()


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
    return Process(head_of(root, create), root, notice)


def head_of(root: Daemon, create: Create) -> Head:
    ours, theirs = MemoryLink.pair()
    head = Head(create, root.name, ours, lambda: (c.link.local_address for c in root.children.all))
    root.services.head_exchange = head.exchange
    detached = root.attach(theirs, create.settings)
    detached.add_done_callback(lambda done: ours.abort(done.result() or ""))
    return head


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
            await head.stopping.wait()
        await head.end_jobs("Its universe was stopped.")
    except PyrunError as error:
        tell(Ready(Refusal.of(error)))
    finally:
        await root.leave(for_good=True)
        await _see_off(list(head.client_links))
    if head.failure:
        raise head.failure


async def _see_off(links: list[Link]) -> None:
    """Let the clients take their output and results, unless they have stalled."""
    for link in links:
        link.close()
    if links:
        await asyncio.wait([running.background(link.flushed()) for link in links], timeout=_TO_READ)
