"""Pretend nodes: a daemon for each name, all on this machine, linked over loopback."""

from pyrun.orted.head.this_host import is_this_host
from pyrun.orted.launchers import Command, LaunchRequest


class Local:
    """Pretend nodes on this machine, for trying a layout without a cluster."""

    all_at_once = False

    def bid(self, request: LaunchRequest) -> int | str:
        if request.settings.launcher == "local" or all(map(is_this_host, request.hosts)):
            return 30
        return "the hosts are not this machine (--launcher local pretends that they are)"

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        return [Command(daemon, [host.name]) for host in request.hosts]
