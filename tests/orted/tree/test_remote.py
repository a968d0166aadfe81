"""Ending a launcher's command, on uvloop as in a daemon."""

import asyncio
import os
import signal

import pytest
import uvloop

from pyrun.orted.launchers import Command
from pyrun.orted.system.subreaper import known_children
from pyrun.orted.tree.remote import Remote
from support.waiting import DEADLINE


@pytest.mark.parametrize("turns", range(4))
def test_a_command_may_be_cancelled_just_as_it_exits(turns):
    """A lost host ends its link and its ssh together, and the loop sees them in any order."""

    async def check():
        running = asyncio.Event()

        async def start():
            running.set()
            return {}

        argv = ["sh", "-c", "echo pyrun-daemon: python; exec sleep 600"]
        task = asyncio.create_task(Remote(Command(argv, ["a"]), start).run())
        await asyncio.wait_for(running.wait(), DEADLINE)
        [pid] = known_children
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=DEADLINE)
        assert task.cancelled() or task.result() is None
        assert not known_children

    uvloop.run(check())
