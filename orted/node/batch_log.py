"""The end of a batch job's log, when Slurm has killed the pyrun that was writing it.

Slurm signals the batch script with the ranks, and kills all that the script started as soon as its
shell has exited. The ranks, in a step of their own, go on saving their work. So each daemon appends
what they still print to the log itself.
"""

import asyncio
import fcntl
import os
from contextlib import suppress

from pyrun.orted.node.isolation import IsolatedJob
from pyrun.orted.system.threads import in_thread
from pyrun.protocol import tree
from pyrun.protocol.errors import LimitError
from pyrun.protocol.job import LogFile, raw
from pyrun.protocol.record import Record


async def finish_log(job: IsolatedJob) -> None:
    """Take the job's output in place of the parent, until it has ended."""
    launch, said = job.launch, asyncio.Queue[Record]()
    if not job.redirect(said.put_nowait):
        return
    job.send(tree.Credit(launch.job, launch.attempt, tree.OUTPUT_WINDOW))
    while not isinstance(message := await said.get(), tree.OutputEnded):
        if isinstance(message, tree.Output):
            for file in launch.spec.batch_log.get(message.stream, ()):
                with suppress(OSError, LimitError):
                    await in_thread(append, file, message)
            job.send(tree.Credit(launch.job, launch.attempt, len(message.data) + tree.OUTPUT_COST))


def append(file: LogFile, output: tree.Output) -> None:
    data = output.data
    if file.labelled:
        data = b"".join(b"[%d] %s\n" % (output.rank, line) for line in data.splitlines())
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW
    with open(os.open(raw(file.path), flags), "wb") as log:
        found = os.fstat(log.fileno())
        # Where the folder is not shared, another file may have the name.
        if (found.st_ino, found.st_uid) == (file.inode, os.getuid()):
            with suppress(OSError):  # On NFS only a lock keeps two hosts' appends apart.
                fcntl.lockf(log, fcntl.LOCK_EX)
            log.write(data)
