"""The temporary folder that a scheduler makes for a job on each host, and deletes afterwards."""

import os
import re

# Those of PBS, LSF, Grid Engine and Flux.
_NAME = re.compile(r"pbs\.\d.*|\d+\.tmpdir|\d+\.\d+\.[A-Za-z].*|jobtmp-\d+-.+")


def is_jobs_folder(path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path)))


def outlasting(folder: str) -> str:
    """For files that must outlive the job: the folder above its own, if that has the same room."""
    above = os.path.dirname(folder)
    usable = is_jobs_folder(folder) and os.access(above, os.W_OK | os.X_OK)
    return above if usable and not os.path.ismount(folder) else folder
