"""The secret that a job's copies share, from which each derives the job's key."""

import codecs
import os
from collections.abc import Mapping

from pyrun.mappers.textfile import read_file
from pyrun.protocol import secret
from pyrun.protocol.copies import Credentials
from pyrun.protocol.errors import AccessError, UsageError
from pyrun.protocol.job import SECRET_VARIABLE

SHORTEST = 16
_LONGEST = 1 << 16
_SCHEDULERS_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")
_REMEDY = "Set PYRUN_SECRET to the same text on all nodes; `pyorted secret` prints a good one."


def read_credentials(file: str | None, environ: Mapping[str, str]) -> Credentials:
    """Blanks around a secret do not count, so a file and a variable with one text agree."""
    if file:
        origin, text = file, read_file(file, "secret file", _LONGEST)
    elif SECRET_VARIABLE in environ:
        origin, text = SECRET_VARIABLE, os.fsencode(environ[SECRET_VARIABLE])
    else:
        try:
            origin, text = secret.path(), secret.as_line(secret.load())
        except AccessError as error:
            raise AccessError(f"The copies need a secret. {error.message}", _REMEDY) from None
    text = text.removeprefix(codecs.BOM_UTF8).strip()
    if len(text) < SHORTEST:
        raise UsageError(
            f"The secret in {origin} has {len(text)} bytes, and needs {SHORTEST} or more: whoever "
            "guesses it can run programs as you.",
            "`pyorted secret` prints a good one.",
        )
    job = next(filter(None, map(environ.get, _SCHEDULERS_JOB)), "")
    return Credentials(text, origin, job)
