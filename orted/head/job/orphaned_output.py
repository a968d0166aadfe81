"""A job's output after Slurm has killed pyrun with its batch script, and spared the head.

Where Slurm kills only the script's process group, the head lives on in its own session. It then
does for the whole job what each daemon does when the head is lost: see orted/node/batch_log.py.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from pyrun.orted.head.slurm import job_state
from pyrun.orted.node.batch_log import additions, append
from pyrun.orted.system.threads import in_thread
from pyrun.protocol import tree
from pyrun.protocol.errors import LimitError
from pyrun.protocol.job import LogFile

_HUNG = 5.0  # Seconds for one write. A mount that hangs must not keep the job from ending.


async def keep_output(
    files: Mapping[int, list[LogFile]],
    arriving: asyncio.Queue[tree.JobMessage],
    done: Callable[[tree.JobMessage], None],
) -> None:
    """Append output to the caller's files. Each message is `done` in turn, written or not."""
    if not await _slurm_may_be_ending_the_job():
        files = {}  # The script goes on, and its next command may have opened the same file anew.
    while True:
        message = await arriving.get()
        for file, data in additions(files, message):
            with suppress(OSError, LimitError):
                try:
                    await asyncio.wait_for(in_thread(append, file, data), _HUNG)
                except TimeoutError:
                    files = {}
        done(message)


async def _slurm_may_be_ending_the_job() -> bool:
    if job := os.environ.get("SLURM_JOB_ID"):
        with suppress(LimitError):
            state = await in_thread(job_state, job)
            return state is None or bool(state.ending)
    return False
