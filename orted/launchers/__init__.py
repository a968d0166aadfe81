"""The ways to start a daemon on another host. Each is a component: see mappers/components.py.

A launcher only says which commands to run. Running them, handing over the key and judging what
went wrong is the same for all, in tree/remote.py.
"""

from collections.abc import Mapping
from typing import Protocol

from pyrun.mappers.components import Framework
from pyrun.protocol.placement import Host
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings


class LaunchRequest(Record):
    hosts: list[Host]
    settings: UniverseSettings
    environ: Mapping[str, str]
    survive: bool = False  # The universe is to outlast a daemon that fails.


class Command(Record):
    """Runs the daemon's argv on its hosts, and gives each of them all of its stdin."""

    argv: list[str]
    hosts: list[str]
    env: Mapping[str, str] | None = None  # None is ours.
    name_variable: str | None = None  # With several hosts: what tells each daemon its name.
    fallback: "tuple[str, Command] | None" = None  # What to run if it fails with these words.


class Launcher(Protocol):
    # True if the head starts all daemons. Otherwise each daemon starts those directly below it.
    all_at_once: bool

    def bid(self, request: LaunchRequest, /) -> int | str: ...

    def commands(self, request: LaunchRequest, daemon: list[str], /) -> list[Command]: ...


LAUNCHERS: Framework[Launcher] = Framework(
    "launcher",
    "pyrun.launchers",
    "--launcher",
    {
        "slurm": "pyrun.orted.launchers.slurm:Slurm",
        "gridengine": "pyrun.orted.launchers.gridengine:GridEngine",
        "ssh": "pyrun.orted.launchers.ssh:Ssh",
        "local": "pyrun.orted.launchers.local:Local",
    },
)
