"""How a universe starts and links its daemons. The same for all its nodes and all its jobs."""

from pyrun.protocol.record import Record


class UniverseSettings(Record):
    launcher: str | None = None  # "ssh", "slurm", "local" or a plug-in's name; None chooses.
    ssh_command: list[str] = ["ssh"]  # May hold {host}, and {command} or {argv}.
    ssh_args: list[str] = []
    remote_python: list[str] | None = None  # The command that is Python on the other hosts.
    interfaces: list[str] = []  # Names or CIDR networks that daemons listen on; empty is all.
    port_range: tuple[int, int] | None = None  # Both ends included.
    fanout: int | None = None  # None is 32 for one job, and 256 for a resident universe.
    start_timeout: float = 60.0
    heartbeat_timeout: float = 20.0
    best_effort: bool = False  # For --check: wait for every host, and do without those that fail.
