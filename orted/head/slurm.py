"""The Slurm job that a head runs in: whether its own host needs a step, and when the job ends."""

import os
import shutil
from collections.abc import Mapping

from pyrun.mappers.slurm_step import in_step
from pyrun.orted.launchers.slurm import outside_allocation, squeue
from pyrun.protocol.client import Create
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

WITHOUT_STEP = (
    "The ranks on {host} run outside a Slurm step, because {why}. They will not hear `scancel -s` "
    "or `#SBATCH --signal`, unless it is sent to pyrun with -b or B:."
)
_PAUSED = ("SUSPENDED", "STOPPED")
_STILL_RUNNING = ("RUNNING", "SIGNALING", "RESIZING", *_PAUSED)


def own_host_needs_step(create: Create, own: str) -> bool | str:
    """Slurm's signals reach steps, not a batch script's children. A text says why we do without."""
    settings, environ = create.settings, os.environ
    by_default = settings.launcher is None and settings.ssh_command == UniverseSettings.ssh_command
    if in_step(environ) or not (by_default or settings.launcher == "slurm"):
        return False
    if outside_allocation(create.hosts, environ):
        return False
    if not shutil.which("srun"):
        return WITHOUT_STEP.format(host=own, why="srun was not found")
    if _is_contained(environ):
        return WITHOUT_STEP.format(host=own, why="a step would not be in pyrun's container")
    return True


def _is_contained(environ: Mapping[str, str]) -> bool:
    """Whether we see other files than the batch script does."""
    try:
        script = environ.get("SLURM_TASK_PID", "self")
        return os.readlink(f"/proc/{script}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
    except OSError:  # We are in another pid or user namespace.
        return True


class SlurmJob(Record):
    end_time: float | None  # None if there is no limit.
    ending: str  # Why Slurm is ending the job, as a sentence; nothing if it is not.
    suspended: bool


def job_state(job: str) -> SlurmJob | None:
    """None if Slurm does not say."""
    fields = "JobID:40,State:40,EndTime:40,PreemptTime:40,Reason:40"
    return parse_state(squeue(job, fields, os.environ), job)


def parse_state(listing: str, job: str) -> SlurmJob | None:
    # One task of an array has the array's own number, and so lists its siblings too.
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) >= 5]
    row = next((row for row in rows if row[0] == job), rows[0] if rows else None)
    if row is None:
        return None
    _, state, end_time, preempted, reason, *_ = row
    if state in _STILL_RUNNING:
        ending = ""
    elif state == "TIMEOUT" or reason == "TimeLimit":
        ending = "Its time in Slurm ran out."
    elif state == "PREEMPTED" or preempted.isdecimal():
        ending = "Slurm cancelled the job, to make room for another."
    else:
        ending = "Slurm cancelled the job."
    return SlurmJob(float(end_time) if end_time.isdecimal() else None, ending, state in _PAUSED)
