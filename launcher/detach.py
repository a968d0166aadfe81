"""`pyrun --detach`: hand a job or a sweep to a universe's head, and print its number."""

from contextlib import closing

from pyrun.client.heads import ask, connect
from pyrun.launcher.display.messages import STDOUT, say, write_stream
from pyrun.launcher.invocation import Invocation
from pyrun.protocol.detached import Detach, DetachedJob


def detach(invocation: Invocation) -> int:
    assert invocation.universe
    with closing(connect(invocation.universe)) as head:
        job = ask(head, Detach(invocation.sweep or invocation.spec))
    assert isinstance(job, DetachedJob)
    if job.status:
        say(job.cause)
        return job.status
    write_stream(STDOUT, f"{job.job}\n")
    return 0
