"""What one node runs of a job. The map, the limits and the attempt are shared by all nodes."""

from pyrun.protocol.job import App, JobSpec, ShippedFile
from pyrun.protocol.record import Record


class LocalCommand(Record):
    apps: list[App]  # Each has its argv, its directory and its own variables.
    env: dict[str, str] = {}  # The variables of whoever gave the command,
    host: str = ""  # and the host on which they did.
    ship: list[ShippedFile] = []
    own_files: dict[str, str] = {}  # As in JobSpec.

    @classmethod
    def of(cls, spec: JobSpec) -> "LocalCommand":
        """The one that the job's client gave for all nodes."""
        return cls(spec.apps, spec.env, spec.host, spec.ship, spec.own_files)
