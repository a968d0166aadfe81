"""Bringing up a universe's daemons on other hosts, and opening its port."""

import asyncio
import os
import time
from collections.abc import Callable

from pyrun.orted.head.head import NO_NODE, Head
from pyrun.orted.head.start_failures import explain
from pyrun.orted.launchers import LAUNCHERS, LaunchRequest
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.running import background, log
from pyrun.orted.system.this_host import is_this_host
from pyrun.orted.tree.bootstrap import Bootstrap
from pyrun.orted.tree.listener import Listener
from pyrun.protocol import tls
from pyrun.protocol.client import Starting, Step
from pyrun.protocol.contact import Contact, read_contact, write_contact
from pyrun.protocol.errors import AlreadyExistsError, DisconnectedError, PyrunError, UsageError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.membership import Adopt, NodeInfo, NodesLost, Progress, StartFailure
from pyrun.protocol.notices import Notice
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

FANOUT = 32
RESIDENT_FANOUT = 256  # Flat, so that a lost node takes no other with it.
RESIDENT_PATIENCE = 600.0  # Seconds for which a daemon that is cut off tries to rejoin.
_EARLIER_HEAD_TIMEOUT = 2.0


async def start_daemons(
    head: Head, root: Daemon, hosts: list[Host], tell: Callable[[Record], None]
) -> list[NodeInfo]:
    """Returns early, with nothing, if the head is stopped meanwhile."""
    settings = head.create.settings
    try:
        return await _start(head, root, hosts, settings, tell)
    except PyrunError:
        only_here = len(hosts) == 1 and is_this_host(hosts[0])
        if not (only_here and settings.launcher == "slurm" and head.nodes.unstarted):
            raise
    # A job on this node alone can do without srun.
    from pyrun.orted.head.slurm import WITHOUT_STEP

    assert root.bootstrap
    words = head.nodes.unstarted[0].words.rpartition("\n")[2].rstrip(".")
    why = f"srun could not start one{f' ({words})' * bool(words)}"
    tell(Notice(WITHOUT_STEP.format(host=hosts[0].name, why=why)))
    await root.bootstrap.close()
    return await _start(head, root, hosts, settings.replace(launcher="local"), tell)


async def _start(
    head: Head,
    root: Daemon,
    hosts: list[Host],
    settings: UniverseSettings,
    tell: Callable[[Record], None],
) -> list[NodeInfo]:
    create = head.create

    def step(text: str) -> None:
        if create.want_steps:
            tell(Step(time.time(), text))

    settings = settings.replace(
        fanout=settings.fanout or (RESIDENT_FANOUT if create.resident else FANOUT)
    )
    if create.node_range:
        settings = settings.replace(best_effort=True)
    if hosts:
        launcher = LAUNCHERS.select(LaunchRequest(hosts, settings, os.environ), settings.launcher)
        settings = settings.replace(launcher=LAUNCHERS.name_of(launcher))
        step(f"Starting daemons by {settings.launcher} on {fold(host.name for host in hosts)}")
    root.settings = head.nodes.settings = settings

    earlier = _earlier_contact(create.contact_file)
    if earlier and await _answers(earlier):
        raise AlreadyExistsError(
            f"The universe {earlier.universe} is running already, with {create.contact_file}.",
            f"Name another contact file, or end it with `pyorted stop {create.contact_file}`.",
        )
    listener = Listener(settings, earlier.port if earlier else 0)
    root.bootstrap = bootstrap = Bootstrap(
        root, listener, Adopt(create.name, settings, hosts, settings.start_timeout)
    )
    bootstrap.open_to_all = create.resident or create.recovering
    bootstrap.on_client = lambda link, first: head.add_client(link).receive(first)
    bootstrap.start()
    for _ in range(4):  # Let the commands start, to work while we make the key.
        await asyncio.sleep(0)
    contact = bootstrap.open(earlier.key if earlier else tls.make_key())
    step(f"Listening at {contact.where()}")
    if bootstrap.open_to_all:
        patience = RESIDENT_PATIENCE if create.resident else settings.heartbeat_timeout
        bootstrap.terms = bootstrap.terms.replace(head=contact, patience=patience)

    up, lost, gone = 0, [], set()

    def hear(news: Record) -> None:
        nonlocal up
        if isinstance(news, Progress):
            up += news.count
            tell(Starting(up, len(hosts)))
        elif isinstance(news, NodesLost):
            gone.update(news.names)
            lost.append(StartFailure(news.names[:1], "lost", "", news.reason))

    head.on_start_news = hear
    gathering = asyncio.ensure_future(bootstrap.gather())
    stopping = asyncio.ensure_future(head.stopping.wait())
    await asyncio.wait([gathering, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    head.on_start_news = None
    if gathering.cancel():
        return []
    joined = gathering.result()
    head.nodes.unstarted = joined.failures + lost
    if not head.nodes.unstarted:
        step(f"All {len(hosts)} daemons are up")
    elif create.node_range and len(joined.nodes) + (root.name != NO_NODE) >= create.node_range[0]:
        tell(Notice(f"Going on with the other hosts. {explain(head.nodes.unstarted, settings)}"))
    elif not create.settings.best_effort:
        raise explain(head.nodes.unstarted, settings)
    if create.contact_file:
        write_contact(contact, create.contact_file)
    elif create.detached and settings.launcher == "slurm" and len(hosts) == len(create.hosts):
        background(_stop_with_allocation(head, bootstrap))
    return [node for node in joined.nodes if node.name not in gone]


async def add_daemons(head: Head, root: Daemon, hosts: list[Host]) -> None:
    """Grow a running universe, by the launcher that it has. Those that start are kept."""
    create, settings = head.create, head.nodes.settings
    if head.stopping.is_set():
        raise DisconnectedError(f"The universe {create.name} is stopping.")
    names = fold(host.name for host in hosts)
    fell_back = settings.launcher == "local" and create.settings.launcher != "local"
    if fell_back:  # See start_daemons.
        raise UsageError(
            f"No daemon can start on {names}, since srun could not start the first.",
            "Give --launcher ssh.",
        )
    try:
        launcher = LAUNCHERS.select(LaunchRequest(hosts, settings, os.environ), settings.launcher)
    except UsageError as error:
        remedy = "Name other hosts, or choose another way to them with --launcher."
        raise UsageError(f"No daemon can start on {names}. {error.message}", remedy) from None
    root.settings = head.nodes.settings = settings.replace(launcher=LAUNCHERS.name_of(launcher))
    # All are our own children, and one that fails takes no other with it.
    settings = root.settings.replace(fanout=len(hosts), best_effort=True)
    if not root.bootstrap:
        terms = Adopt(create.name, settings, [], settings.start_timeout)
        root.bootstrap = Bootstrap(root, Listener(settings), terms)
        root.bootstrap.open(tls.make_key())
    joined = await root.bootstrap.extend(hosts, settings)
    came = {node.name for node in joined.nodes}
    head.nodes.names.name_more(host for host in hosts if host.name in came)
    head.nodes.add(joined.nodes)
    if joined.failures:
        raise explain(joined.failures, settings)


async def _stop_with_allocation(head: Head, bootstrap: Bootstrap) -> None:
    """Slurm ends only what runs on its nodes, and a head on a login host would stay for ever."""
    await bootstrap.until_commands_end()
    empty = asyncio.Event()
    head.nodes.when(lambda: not head.nodes.up, empty.set)
    await empty.wait()
    log("Stopping, as Slurm has ended all the daemons.")
    head.stop()


async def _answers(contact: Contact) -> bool:
    from pyrun.protocol.dial import dial

    try:
        (await dial(contact, "its head", _EARLIER_HEAD_TIMEOUT)).close()
    except DisconnectedError:
        return False
    return True


def _earlier_contact(path: str | None) -> Contact | None:
    """A head that restarts keeps its key and port, so that copies of its file still work."""
    if not path or not os.path.exists(path) or not os.path.getsize(path):
        return None
    try:
        contact = read_contact(path)
    except UsageError as error:
        raise UsageError(error.message, "Remove it, or name another contact file.") from None
    status = os.stat(path)
    private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return contact if private else None
