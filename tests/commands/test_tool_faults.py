"""pyorted ends with a cause and a remedy when its directory is gone or its head is suspended."""

import os
import signal

import pytest

from support.programs import REPORT, shell
from support.universes import Universe, pretend, resident


def in_deleted_directory(pyrun):
    return pyrun.under(shell('mkdir gone; cd gone; rmdir ../gone; exec "$@"'))


def test_a_universe_starts_in_a_deleted_directory(pyrun):
    with resident(in_deleted_directory(pyrun), pretend("a,b")) as universe:
        assert Universe(pyrun, universe.address).pyrun.ok("-np", 2, "echo").stdout == "\n\n"


@pytest.mark.parametrize(
    "words",
    [["start", "unused", "--contact-file"], ["serve", "--contact-file"], ["serve", "--join"]],
    ids=["start", "serve", "join"],
)
def test_a_path_in_a_deleted_directory_is_refused(pyrun, words):
    in_deleted_directory(pyrun).pyorted(words, "contact").expect(125, "deleted", "whole path")


@pytest.mark.slow
def test_no_tool_waits_for_ever_for_a_suspended_head(pyrun):
    with resident(pyrun, pretend("a:2"), "--heartbeat-timeout", 600) as universe:
        stubborn = shell(f"trap 'echo asked' TERM; {REPORT}; while :; do sleep 0.1; done")
        jobs = [universe.running("--grace", 600, stubborn)[0] for _ in range(2)]
        head = universe.json("status")["pid"]
        universe.tool("registry", "put", "config", "solver", "method=cg").expect(0)
        tools = [universe.start_tool("registry", "watch", "config", "--existing")]
        tools[0].until_output("method")
        for job, words in zip(jobs, (["kill", 1], ["stop"]), strict=True):
            tools.append(universe.start_tool(words))
            job.until_output("asked")
        os.kill(head, signal.SIGSTOP)
        try:
            later = "status", "ps", "top", "stack", "names", "stop", "kill 2", "registry dump"
            tools += [universe.start_tool(line.split()) for line in later]
            for tool in tools:
                tool.finished().expect(125, "no answer", universe.address, "pyorted stop --force")
        finally:
            universe.tool("stop", "--force").expect(0)
