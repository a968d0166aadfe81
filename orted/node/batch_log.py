"""The end of a batch job's log, when Slurm has killed the pyrun that was writing it.

Slurm signals the batch script with the ranks, and kills all that the script started as soon as its
shell has exited. The ranks, in a step of their own, go on saving their work. So each daemon appends
what they still print to the log itself, and where the files are that nobody will fetch now.
"""

import asyncio
import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress

from pyrun.orted.node.isolation import IsolatedJob
from pyrun.orted.system.threads import in_thread
from pyrun.protocol import tree
from pyrun.protocol.errors import LimitError
from pyrun.protocol.job import LogFile, raw
from pyrun.protocol.record import Record
from pyrun.protocol.ship import kept_in


async def finish_log(job: IsolatedJob) -> None:
    """Take the job's output in place of the parent, until it has ended."""
    launch, said = job.launch, asyncio.Queue[Record]()
    if not job.redirect(said.put_nowait):
        return
    job.send(tree.Credit(launch.job, launch.attempt, tree.OUTPUT_WINDOW))
    while not isinstance(message := await said.get(), tree.OutputEnded):
        for file, data in additions(launch.spec.batch_log, message):
            with suppress(OSError, LimitError):
                await in_thread(append, file, data)
        if isinstance(message, tree.Output):
            job.send(tree.Credit(launch.job, launch.attempt, len(message.data) + tree.OUTPUT_COST))


def additions(logs: Mapping[int, list[LogFile]], message: Record) -> list[tuple[LogFile, bytes]]:
    """What each file is to get for a message that was meant for pyrun."""
    match message:
        case tree.Output(_, _, rank, stream, _, data):
            labelled = b"".join(b"[%d] %s\n" % (rank, line) for line in data.splitlines())
            return [(file, labelled if file.labelled else data) for file in logs.get(stream, ())]
        case tree.Kept(_, _, host, folder):
            line = raw(f"pyrun: On {host}: {kept_in(folder)}\n")
            return [(file, line) for file in logs.get(tree.STDERR, ())]
    return []


def append(file: LogFile, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW
    with open(os.open(raw(file.path), flags), "wb") as log:
        found = os.fstat(log.fileno())
        # Where the folder is not shared, another file may have the name.
        if (found.st_ino, found.st_uid) == (file.inode, os.getuid()):
            with suppress(OSError):  # On NFS only a lock keeps two hosts' appends apart.
                fcntl.lockf(log, fcntl.LOCK_EX)
            log.write(data)
