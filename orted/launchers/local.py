"""Pretend nodes: a daemon for each name, all on this machine, linked over loopback."""

from pyrun.orted.launchers import Command, LaunchRequest


class Local:
    """Pretend nodes on this machine, for trying a layout without a cluster."""

    all_at_once = False

    def bid(self, request: LaunchRequest) -> int | str:
        if request.settings.launcher == "local":
            return 30
        return "it is used only with --launcher local"

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        return [Command(daemon, [host.name]) for host in request.hosts]
