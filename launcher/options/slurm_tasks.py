"""`srun pyrun`, in a step of several tasks: each task is a copy of this command.

These are the lines whose copies do not meet. One for a single node is a job of each copy's own, and
runs where srun put it. Any other describes the whole job, and must not run once for each copy.
"""

import os
import subprocess
from collections.abc import Mapping

from pyrun.client.settings import comma_list
from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.errors import UsageError

_PATIENCE = 10  # Seconds for squeue.


def settle_copies(reader: OptionReader, environ: Mapping[str, str]) -> None:
    tasks, task = environ.get("SLURM_STEP_NUM_TASKS", "1"), environ.get("SLURM_PROCID", "0")
    options = reader.options
    if tasks == "1" or options.get("universe") or options.get("dry_run"):
        return
    sections = [section.options for section in reader.sections]
    if any("hosts" in each or "hostfile" in each for each in sections):
        here = {"localhost", "127.0.0.1", os.uname().nodename, environ.get("SLURMD_NODENAME")}
        named = (item for each in sections for item in comma_list(each.get("hosts", ())))
        alone = here.issuperset(item.partition(":")[0] for item in named)
        alone &= all("hosts" in each for each in sections)
    else:
        alone = options.get("allocation") == "none" or str(options.get("nnodes")) in ("1", "1:1")
    if alone:
        reader.default("--allocation", "--allocation", "none")
    # A script that starts pyrun in the first task alone is in order, and only srun knows of others.
    elif task != "0" or "nnodes" in options or _started_by_srun(environ):
        raise UsageError(
            f"This pyrun is task {task} of {tasks} that srun started, and each would run the "
            "whole job.",
            "Leave out srun: pyrun starts the ranks on all of the allocation's nodes by itself. "
            "Or count each node's ranks with --nproc-per-node alone, and give srun one task a "
            "node. For a separate job in each task, add --standalone.",
        )


def _started_by_srun(environ: Mapping[str, str]) -> bool:
    """A step is named after its program."""
    step = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    try:
        command = ["squeue", "--noheader", f"--steps={step}", "--format=%j"]
        name = subprocess.run(command, capture_output=True, timeout=_PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return name.strip() == b"pyrun"
