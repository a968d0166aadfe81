"""An exception in one job's handling fails that job, which still reports its start and its end."""

import asyncio
import os

import pytest

from pyrun.orted.node import local_job, output, stdin
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.launch import Starter
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree.reduce import Reduction
from pyrun.orted.wireup.pmi.dialect import PmiDialect
from pyrun.protocol import tree
from pyrun.protocol.job import App
from pyrun.protocol.link import MemoryLink
from pyrun.protocol.settings import UniverseSettings
from support import processes
from support.launches import launch_of, map_of
from support.waiting import DEADLINE

MILESTONES = [tree.Started, tree.Ended, tree.OutputEnded]
TALKS = 'echo out; echo cmd=get_maxes >&"$PMI_FD"; exec sleep 600'


class Parent:
    """The other end of a daemon's link."""

    def __init__(self, **options):
        self.daemon = Daemon("n0", ShepherdPool(None), root=True, **options)
        self.link, theirs = MemoryLink.pair()
        self.heard, self._news = [], asyncio.Event()
        self.link.on_message = self._hear
        self.daemon.attach(theirs, UniverseSettings())

    def _hear(self, message):
        self.heard.append(message)
        if isinstance(message, tree.Started):
            self.link.send(tree.Stdin(message.job, 0, b"input\n"))
        self._news.set()

    def launch(self, job, script, mark="none"):
        app = App(["/bin/sh", "-c", script], "/")
        launch = launch_of(map_of([0]), app, stdin=0, env={"PATH": os.defpath, "MARK": mark})
        self.link.send(launch.replace(job=job))

    async def failures_of(self, job):
        async with asyncio.timeout(DEADLINE):
            while tree.OutputEnded(job, 0) not in self.heard:
                self._news.clear()
                await self._news.wait()
        self.link.send(tree.Forget(job, 0))
        said = [each for each in self.heard if each.job == job and type(each) in MILESTONES]
        assert list(map(type, said)) == MILESTONES
        return said[1].failures


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (local_job.LocalJob, "_place_ranks"),
        (Starter, "settings"),
        (Starter, "_order"),
        (local_job.LocalJob, "_hear"),
        (local_job.LocalJob, "send"),
        (output.OutputReader, "_take"),
        (stdin.StdinWriter, "_write"),
        (PmiDialect, "_read"),
        (Reduction, "up"),
        (Reduction, "down"),
    ],
)
async def test_an_exception_fails_one_job_and_kills_its_ranks(owner, method, monkeypatch, capfd):
    def fail(*_):
        raise MemoryError

    parent, mark = Parent(), os.urandom(8).hex()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, fail)
            parent.launch(1, TALKS, mark)
            [failure] = await parent.failures_of(1)
        assert (failure.status, failure.hosts) == (125, ["n0"])
        assert "out of memory" in failure.detail
        assert "MemoryError" in capfd.readouterr().err
        assert processes.with_variable("MARK", mark) == []
        parent.launch(2, "read line")
        assert await parent.failures_of(2) == []
    finally:
        await parent.daemon.leave(for_good=True)


async def test_a_stand_in_needs_no_process_and_its_error_is_reported_by_the_given_clock(capfd):
    def broken(node, launch, up, scope):
        raise ImportError("No module named 'pyrun.gone'")

    parent = Parent(make_local_job=broken, clock=lambda: 42.0)
    parent.launch(1, "true")
    [failure] = await parent.failures_of(1)
    assert (failure.time, failure.kind) == (42.0, "start")
    assert "start the universe again" in failure.remedy
    assert "pyrun.gone" in capfd.readouterr().err
    await parent.daemon.leave(for_good=True)


async def test_a_node_that_is_stopped_at_once_still_says_that_it_lacks_the_program():
    parent = Parent()
    parent.link.send(launch_of(map_of([0]), App(["/no/such/program"], "/")).replace(job=1))
    parent.link.send(tree.StopRanks(1, 0, 15))
    try:
        assert [failure.status for failure in await parent.failures_of(1)] == [127]
    finally:
        await parent.daemon.leave(for_good=True)
