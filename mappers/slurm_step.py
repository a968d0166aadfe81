"""Whether a process runs in a step of a Slurm job: in what srun started, and not in the script."""

from collections.abc import Mapping

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Such as the shell of salloc, which has the job's own counts.


def is_task(environ: Mapping[str, str]) -> bool:
    """srun started this process, or one above it, and the step's variables describe it."""
    step = environ.get("SLURM_STEP_ID", "0")
    ordinary = step.isdecimal() and len(step) < 12 and int(step) < _FIRST_SPECIAL_STEP
    return ordinary and bool(environ.get("SLURM_STEP_NODELIST"))


def in_step(environ: Mapping[str, str]) -> bool:
    """Our own ranks are in one too, though they do not get its variables."""
    return "SLURM_JOB_ID" in environ and (is_task(environ) or "PYRUN_RANK" in environ)
