"""What the head knows of one job."""

import time
from typing import TYPE_CHECKING, Literal

from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap

if TYPE_CHECKING:
    from pyrun.orted.head.run import Run
    from pyrun.orted.tree.exchange import Incoming

# "ended" is once no process is left; the job is listed until its output has been delivered.
JobState = Literal["queued", "starting", "running", "stopping", "ended"]


class Job:
    def __init__(self, number: int, spec: JobSpec, run: "Run", parent: int | None = None) -> None:
        self.id = number
        self.spec = spec
        self.run = run
        self.parent = parent
        self.state: JobState = "queued"
        self.submitted = time.time()
        self.launched = 0.0
        self.map: JobMap | None = None  # From its launch on.
        self.name = ""  # Of this attempt: see Launch.
        self.preput: dict[str, str] = {}
        self.spawn_call: Incoming | None = None  # Its parent's, until its ranks have started.
        self.stillborn = False  # It could not be spawned, which is its parent's to deal with.

    @property
    def title(self) -> str:
        """What listings call it."""
        return self.spec.name or " : ".join(" ".join(app.argv) for app in self.spec.apps)
