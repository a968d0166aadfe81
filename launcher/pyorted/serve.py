"""`pyorted serve`: a head or a node daemon in the foreground, as a service manager wants it."""

import os
import socket
from typing import NoReturn

import click

from pyrun.client.settings import MAX_NUMBER, read_settings
from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.reader import Options
from pyrun.launcher.pyorted.lifecycle import absolute, contact_file_option, journal_option
from pyrun.launcher.pyorted.pyrun_flags import CommandWithFlags
from pyrun.orted import early
from pyrun.protocol import local
from pyrun.protocol.calls import Refusal
from pyrun.protocol.client import Create, Ready
from pyrun.protocol.contact import read_contact
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import expand
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record

_HEAD_FLAGS = [f for f in DAEMON_FLAGS if f.key in ("interface", "port_range", "heartbeat_timeout")]


@click.command(cls=CommandWithFlags, flags=_HEAD_FLAGS)
@click.argument("name", required=False)
@contact_file_option
@journal_option
@click.option(
    "--join",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Be a node of the universe that this contact file leads to, and rejoin it when need be.",
)
@click.option(
    "--slots",
    metavar="N",
    type=click.IntRange(1, MAX_NUMBER),
    help="This host's slots. By default its cores are counted, and are no limit.",
)
@click.option(
    "--node-name", metavar="NAME", help="With --join: the node's name, if not the host's."
)
@click.option("--head-only", is_flag=True, help="Run no ranks on the head's host.")
@click.option("--names-only", is_flag=True, help="Be only a name server, for pyrun --name-server.")
def serve(
    name: str | None,
    contact_file: str | None,
    journal: str | None,
    join: str | None,
    slots: int | None,
    node_name: str | None,
    head_only: bool,
    names_only: bool,
    given: Options,
) -> None:
    """Run a head or a node daemon in the foreground, and log to stderr.

    \b
    pyorted serve [NAME] --contact-file FILE      a head; its host is a node too
    pyorted serve --join FILE                     a node: no ssh, no Slurm
    pyorted serve --names-only --contact-file F   a name server
    """
    if join:
        source = click.get_current_context().get_parameter_source
        typed = click.core.ParameterSource.COMMANDLINE  # Their variables may be set for all hosts.
        _refuse(
            "is for the head, and --join starts a node",
            {"NAME": name, "--contact-file": contact_file, "--journal": journal},
            {"--head-only": head_only, "--names-only": names_only},
            {flag.names[0]: source(flag.key) is typed for flag in _HEAD_FLAGS},
        )
        _serve_node(absolute(join), _node_name(node_name), slots)
    if not contact_file and (name is None or head_only or names_only):
        raise UsageError(
            "Nothing could reach this daemon without a contact file.",
            "Give --contact-file FILE for a head, or --join FILE for a node.",
        )
    _refuse("is for a node that joins a head", {"--node-name": node_name})
    hosts_ranks = not (head_only or names_only)
    if not hosts_ranks:
        _refuse("is for a host that runs ranks", {"--slots": slots})
    if name is None:
        name = f"{os.getpid()}.{os.urandom(2).hex()}"
    local.check_name(name)
    create = Create(
        name,
        [Host(os.uname().nodename, slots)] if slots else [],
        read_settings(given, os.environ).replace(launcher=None),
        resident=True,
        detached=True,
        contact_file=contact_file and absolute(contact_file),
        names_only=names_only,
        journal=journal and absolute(journal),
    )
    _serve_head(create, hosts_ranks)


def _refuse(why: str, *options: dict[str, object]) -> None:
    for name in (name for group in options for name, value in group.items() if value):
        raise UsageError(f"{name} {why}.", "Leave it out.")


def _node_name(name: str | None) -> str:
    if name is not None and expand(name) != [name]:
        raise UsageError(f"--node-name cannot be {name!r}.", "Give the name of one host.")
    return name or os.uname().nodename


def _serve_head(create: Create, hosts_ranks: bool) -> NoReturn:
    manager = ServiceManager()
    shepherd = early.prepare(resident=True)
    from pyrun.orted import running
    from pyrun.orted.head import main as head
    from pyrun.orted.node.shepherds import ShepherdPool

    refusals: list[Refusal] = []

    def hear(message: Record) -> None:
        if isinstance(message, Ready) and message.refusal:
            refusals.append(message.refusal)
        elif isinstance(message, Ready):
            where = f", and its contact file is {create.contact_file}" * bool(create.contact_file)
            running.log(f"The universe {create.name} is ready{where}.")
            manager.ready()

    async def run() -> None:
        await head.serve(head.new_head(create, ShepherdPool(shepherd), hosts_ranks), hear)
        if refusals:
            raise refusals[0].error()

    running.run(run(), b"pyrun-head")


def _serve_node(contact_file: str, name: str, slots: int | None) -> NoReturn:
    if os.path.exists(contact_file):  # One that the head has yet to write is waited for.
        read_contact(contact_file)
    manager = ServiceManager()
    shepherd = early.prepare(resident=True)
    from pyrun.orted import running
    from pyrun.orted.node.main import serve_joined

    running.log.enabled = True
    running.run(serve_joined(contact_file, name, slots, shepherd, manager.ready), b"pyrun-node")


class ServiceManager:
    """systemd's readiness protocol (sd_notify), if we were started with it."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no rank speaks in our name.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")

    def ready(self) -> None:
        from pyrun.orted.running import log

        address, self._address = self._address, ""
        if address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
                try:
                    notifier.sendto(
                        b"READY=1", "\0" + address[1:] if address[0] == "@" else address
                    )
                except OSError as error:
                    log(f"Cannot tell the service manager that we are ready: {error.strerror}.")
