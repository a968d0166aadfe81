"""`pyorted start`, `status` and `stop`: a universe that stays in the background."""

import os
import signal
import time
from contextlib import closing, suppress

import click

from pyrun.client import heads as client
from pyrun.client.settings import read_settings
from pyrun.launcher.display.startup import await_ready
from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.placement_flags import HOST_FLAGS, placement_options
from pyrun.launcher.options.reader import Options
from pyrun.launcher.pyorted import documents, universes
from pyrun.launcher.pyorted.display import (
    cell,
    duration,
    json_option,
    screen_width,
    show,
    show_json,
    table,
)
from pyrun.launcher.pyorted.pyrun_flags import CommandWithFlags
from pyrun.launcher.standby import deputies, short_way
from pyrun.mappers.mapping import universe_hosts
from pyrun.mappers.request import read_placement
from pyrun.orted.inside.descendants import stat_of
from pyrun.protocol import local
from pyrun.protocol.channel import Channel
from pyrun.protocol.client import Create
from pyrun.protocol.contact import read_contact
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError, WaitTimeoutError
from pyrun.protocol.hello import OtherProtocolError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.phrases import counted
from pyrun.protocol.status import GetStatus, NodeStatus, Status, StopUniverse

contact_file_option = click.option(
    "--contact-file",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Admit nodes and clients from other hosts, and write the addresses and the key to FILE.",
)
journal_option = click.option(
    "--journal",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Keep the detached jobs in FILE, so that a restarted head has them again.",
)


@click.command(cls=CommandWithFlags, flags=[*HOST_FLAGS, *DAEMON_FLAGS])
@click.argument("name")
@contact_file_option
@journal_option
@click.option(
    "--log",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Add the log to FILE (default: a file in ~/.local/state/pyrun).",
)
@click.option("-v", "--verbose", is_flag=True, help="Show each step of the start, with its time.")
@json_option
def start(
    name: str,
    contact_file: str | None,
    journal: str | None,
    log: str | None,
    verbose: bool,
    as_json: bool,
    given: Options,
) -> None:
    """Start a universe in the background, and return when it is ready.

    Its nodes are the hosts that you name, or else the scheduler's allocation, or else this machine.
    """
    local.listen("head", name).close()  # Refuse a name that is taken before touching its log.
    create = Create(
        name,
        universe_hosts(read_placement(*placement_options(given, [given]), os.environ)),
        read_settings(given, os.environ),
        resident=True,
        detached=True,
        contact_file=contact_file and absolute(contact_file),
        want_steps=verbose,
        journal=journal and absolute(journal),
    )
    path, descriptor = _open_log(name, log)
    _leave_deleted_directory()
    channel, pid = client.start_head(descriptor, resident=True)
    with closing(channel):
        try:
            channel.send(create)
            _await_ready(channel, path, verbose)
        except BaseException:
            with suppress(ChildProcessError, ProcessLookupError):  # If SIGCHLD is ignored.
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
                os.waitpid(pid, 0)
            raise
        found: Status = universes.ask(channel, GetStatus())
    _keep_deputies(name)
    if as_json:
        show_json(documents.universe(found))
    else:
        slots = counted(sum(node.slots for node in found.nodes), "slot")
        show(f"The universe {name} is ready, with {slots} on {counted(len(found.nodes), 'node')}.")


def _keep_deputies(name: str) -> None:
    """For runs from surroundings like ours, and for as long as the head keeps a connection."""
    with suppress(PyrunError):  # Runs will load the client themselves.
        lifeline = client.connect(name).connection.detach()
        deputies.start(lifeline, short_way.address())
        os.close(lifeline)


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise UsageError(
            f"{path} is relative to the current directory, which has been deleted.",
            "Change to a directory that exists, or give the whole path.",
        ) from None


def _leave_deleted_directory() -> None:
    """A universe needs none: each job brings its own."""
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir("/")


def _open_log(name: str, path: str | None) -> tuple[str, int]:
    """The default log starts anew, and the one before it is kept: it may explain a crash."""
    try:
        if path is None:
            state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
            os.makedirs(f"{state}/pyrun", 0o700, exist_ok=True)
            path = f"{state}/pyrun/{name}@{os.uname().nodename}.log"  # Hosts share homes.
            with suppress(FileNotFoundError):
                os.replace(path, f"{path}.old")
        return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise UsageError(
            f"Cannot write the log at {error.filename}: {error.strerror}.",
            "Name another file with --log.",
        ) from None


def _await_ready(channel: Channel, log: str, verbose: bool) -> None:
    try:
        await_ready(channel, verbose, "pyorted")
    except DisconnectedError:
        raise DisconnectedError(
            "The head ended before the universe was ready.", f"Its log is {log}."
        ) from None


@click.command()
@universes.universe_argument
@json_option
def status(universe: str | None, as_json: bool) -> None:
    """Show a universe and its nodes, or list all universes on this host.

    The exit status is 125 if the one that you name is not running.
    """
    found = list(universes.survey(universe, lambda head: universes.ask(head, GetStatus())))
    if as_json:
        each = list(map(documents.universe, found))
        show_json(each[0] if universe else {"universes": each})
    elif universe:
        show(*_details(found[0]))
    elif found:
        heads = "UNIVERSE KIND STATE NODES SLOTS USED JOBS QUEUED UPTIME"
        right, width = heads.split()[3:], screen_width()
        show(*table(heads, map(_summary, found), right=right, elastic=["UNIVERSE"], width=width))
    else:
        show(universes.none_running())


def _summary(found: Status) -> list[object]:
    up = [node for node in found.nodes if node.state == "up"]
    return [
        found.name,
        documents.kind(found),
        found.state,
        len(up),
        sum(node.slots for node in up),
        sum(node.used for node in up),
        found.running,
        found.queued,
        duration(found.now - found.started),
    ]


def _details(found: Status) -> list[str]:
    name, kind, state, nodes, slots, used, running, queued, uptime = _summary(found)
    facts = {
        "Universe": f"{name} ({kind}), {state}, up {uptime}",
        "Head": f"pid {found.pid} on {found.host}, pyrun {found.release}",
        "Nodes": f"{nodes} up, with {used} of {slots} slots in use",
        "Jobs": f"{running} running, {queued} queued",
        "Contact": found.contact_file,
        "Log": found.log,
    }
    lines = [f"{key:<10}{cell(text)}" for key, text in facts.items() if text]
    alike: dict[NodeStatus, list[str]] = {}
    for node in found.nodes:
        alike.setdefault(node.replace(name="", pid=0), []).append(node.name)
    rows = [
        [fold(names), node.state, node.slots, node.used, node.used_cpus, node.used_gpus]
        for node, names in alike.items()
    ]
    if rows:
        heads, elastic = "NODES STATE SLOTS USED BOUND-CPUS GPUS", ["NODES", "BOUND-CPUS"]
        lines += [
            "",
            *table(heads, rows, right=["SLOTS", "USED"], elastic=elastic, width=screen_width()),
        ]
    lost = [cell(f"Lost {fold(names)}. {n.reason}") for n, names in alike.items() if n.reason]
    return [*lines, "", *lost] if lost else lines


@click.command()
@universes.universe_argument
@click.option(
    "--force",
    is_flag=True,
    help="Kill a head on this host at once, even if it hangs. Its jobs get no grace period.",
)
@json_option
def stop(universe: str | None, force: bool, as_json: bool) -> None:
    """End a universe and its jobs, and return when all of it is gone.

    On the head's host, this also works for a universe that another release of pyrun started.
    """
    if not universe:
        raise UsageError("No universe is named.", "Give its name: `pyorted status` lists them.")
    name = universes.resolve(universe)
    pid = _kill(name) if force else _ask_to_stop(name)
    if pid:
        _await_exit(name, pid)  # Its name is free only then.
    if as_json:
        show_json({"universe": name, "state": "stopped"})
    else:
        show(cell(f"The universe {name} has stopped."))


def _ask_to_stop(name: str) -> int:
    """Returns the head's pid, or 0 if it is out of our sight."""
    try:
        with universes.watched(name) as channel:
            pid = local.peer_pid(channel.connection)
            with suppress(DisconnectedError):
                universes.ask(channel, StopUniverse())
                while True:
                    channel.receive()
        return 0 if pid == os.getpid() else pid  # Our own tunnel to another host.
    except OtherProtocolError:
        if pid := _signal_head(name, signal.SIGTERM):  # It means the same in every release.
            return pid
        raise
    except DisconnectedError:  # To a contact file's addresses, another protocol is no connection.
        if (here := _name_on_this_host(name)) and _has_other_protocol(here):
            return _ask_to_stop(here)
        raise


def _kill(name: str) -> int:
    """Without a word to the head, which may hang, or have a secret that we have lost."""
    if pid := _signal_head(name, signal.SIGKILL):
        return pid
    if _is_contact_file(name):
        name = read_contact(name).universe
    else:
        client.connect(name).close()  # It raises if there is no such universe.
    raise UsageError(
        "--force needs the head's process.",
        f"Run `pyorted stop --force {name}` on the head's host.",
    )


def _signal_head(name: str, number: int) -> int:
    """Returns its pid, or 0 if no process within our sight holds that name."""
    if "/" in name or not (connection := local.connect("head", name)):
        return 0
    with closing(connection):
        pid = local.peer_pid(connection)
    if pid:
        with suppress(ProcessLookupError):  # It was stopping already.
            os.kill(pid, number)
    return pid


def _is_contact_file(name: str) -> bool:
    return "/" in name or (os.path.isfile(name) and name not in local.names("head"))


def _name_on_this_host(name: str) -> str | None:
    """That of a contact file's universe, if all its addresses are this host's."""
    from pyrun.protocol.addresses import is_own_address

    if not _is_contact_file(name):
        return None
    contact = read_contact(name)
    return contact.universe if all(map(is_own_address, contact.addresses)) else None


def _has_other_protocol(name: str) -> bool:
    try:
        client.connect(name, universes.ANSWER_TIMEOUT).close()
    except PyrunError as error:
        return isinstance(error, OtherProtocolError)
    return False


def _await_exit(name: str, pid: int) -> None:
    last_ran = time.monotonic()
    while (fields := stat_of(pid)) and fields[0] not in (b"Z", b"X"):
        if fields[0] not in (b"T", b"t"):
            last_ran = time.monotonic()
        elif time.monotonic() > last_ran + universes.ANSWER_TIMEOUT:
            raise WaitTimeoutError(
                f"The head of {name} is suspended, and cannot end.",
                f"Continue it with `kill -CONT {pid}`, or use `pyorted stop --force {name}`.",
            )
        time.sleep(0.005)
