"""Attaching to a rank on a node that has run out of something."""

import asyncio
import errno
import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pyrun.orted.diagnose.consoles.service import Consoles
from pyrun.protocol.consoles import Attach


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        ("os.openpty", OSError(errno.ENOSPC, "No space left on device"), "pty"),
        ("_thread.start_new_thread", RuntimeError("can't start new thread"), "processes"),
    ],
)
async def test_the_terminal_is_refused_and_the_job_runs_on(monkeypatch, function, error, words):
    job = Mock(ranks={0: SimpleNamespace(rank=0, pid=os.getpid(), exit=None)}, stopping=False)
    job.launch.spec.stall_timeout = 0
    consoles = Consoles(job, Mock(address="n1"), Mock())
    monkeypatch.setattr(function, Mock(side_effect=error))
    for _ in range(2):  # The first leaves the rank free for another try.
        call = Mock()
        async with asyncio.TaskGroup() as job.scope:
            consoles.attach(Attach(1, 0, (24, 80), "xterm", False, False), call)
        [refusal] = call.refuse.call_args.args
        assert words in refusal.message + refusal.remedy
