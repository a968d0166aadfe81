"""Starting daemons through ssh, or any program that runs a command on a named host."""

import math
import os
import shutil

from pyrun.orted.launchers import Command, LaunchRequest
from pyrun.orted.launchers.ssh_log import HAS_REMOTE_COMMAND
from pyrun.protocol.placement import Host
from pyrun.protocol.settings import UniverseSettings


class Ssh:
    """ssh, or the program that --ssh-command names; each daemon starts those below it."""

    all_at_once = False

    def bid(self, request: LaunchRequest) -> int | str:
        program = request.settings.ssh_command[0]
        if not shutil.which(program):
            return f"{program} was not found"
        # A user who says how to reach the hosts means it, inside an allocation too.
        return 10 if request.settings.ssh_command == UniverseSettings.ssh_command else 40

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        return [_command(host, request.settings, daemon) for host in request.hosts]


def _command(host: Host, settings: UniverseSettings, daemon: list[str]) -> Command:
    program, *words = settings.ssh_command
    line = " ".join(["exec", *map(quote, daemon)])
    login = (["-l", host.user] if host.user else []) + (["-p", str(host.port)] if host.port else [])
    if not any(mark in word for word in words for mark in ("{host}", "{command}", "{argv}")):
        # The first value for an option wins, so the host's come before the user's, and ours last.
        ours = _ssh_options(settings) if os.path.basename(program) == "ssh" else []
        rest = [*login, *words, *settings.ssh_args, *ours, host.name, line]
        # Only an ssh that has met a RemoteCommand is told to drop it: before 7.6 it is unknown.
        without = Command([program, "-o", "RemoteCommand=none", *rest], [host.name])
        return Command([program, *rest], [host.name], fallback=(HAS_REMOTE_COMMAND, without))
    argv = [program, *settings.ssh_args]
    for word in words:
        if word == "{argv}":
            argv += daemon
        else:
            pieces = (piece.replace("{host}", host.name) for piece in word.split("{command}"))
            argv.append(line.join(pieces))
    has_command = any(word == "{argv}" or "{command}" in word for word in words)
    return Command(argv if has_command else [*argv, line], [host.name])


def _ssh_options(settings: UniverseSettings) -> list[str]:
    return [
        "-T",  # A terminal would echo the key.
        *("-o", "BatchMode=yes"),  # There is nobody to ask.
        "-v",  # See ssh_log.py.
        *("-o", "ControlMaster=no"),  # A master is used. If we were one, our exit would cut others.
        *("-o", "ForwardX11=no"),
        *("-o", f"ConnectTimeout={math.ceil(settings.start_timeout)}"),
        *("-o", "ServerAliveInterval=15"),  # Or it would wait for ever if we were killed.
        "--",
    ]


def quote(word: str) -> str:
    """A word as sh, csh and fish all read it back. shlex.quote breaks in the last two.

    Within single quotes csh still acts on "!", and fish on a backslash; outside them, all three
    take a backslash before either.
    """
    for special in "\\'!":
        word = word.replace(special, "\0" + special + "\0")
    pieces = word.split("\0")
    return "".join(
        "\\" + piece if index % 2 else f"'{piece}'" for index, piece in enumerate(pieces)
    )
