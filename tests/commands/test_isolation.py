"""One job, node or client in trouble harms no other, and no trouble ends with status 0."""

import os
import signal
import subprocess

import pytest

from support import processes
from support.programs import REPORT, python, shell
from support.universes import pretend, resident


def daemon_of(rank_pid):
    return processes.parent(processes.parent(rank_pid))


def test_output_that_is_lost_with_its_node_fails_the_job(pyrun):
    # The head takes about 5 MB for a slow reader. What the others write then stays in their pipes.
    program = shell("""
        lines() { head -c $1 /dev/zero | tr '\\0' '\\n'; }
        if [ $PYRUN_RANK = 0 ]; then lines 4500000; echo $PPID >shepherd
        else until [ -s shepherd ]; do sleep 0.1; done; lines 50000; fi
    """)
    flags = "--launcher", "local", "-H", "a:32"
    reading, writing = os.pipe()
    job = pyrun.start(flags, program, stdout=writing)
    os.close(writing)
    job.until(lambda: '"ended"' in pyrun.pyorted("ps", "--json", "-u", job.pid).stdout)
    os.kill(processes.parent(int((pyrun.cwd / "shepherd").read_text())), signal.SIGKILL)
    subprocess.run(["cat"], stdin=reading, stdout=subprocess.DEVNULL, timeout=60)
    os.close(reading)
    job.finished().expect(125, "lost a", "output may be missing")


def test_a_restart_avoids_every_node_that_is_leaving(pyrun):
    first = f"{REPORT}; trap '' TERM; until [ -e go ]; do sleep 0.05; done"
    program = shell(f"if [ $PYRUN_RESTART_COUNT = 0 ]; then {first}; else echo $PYRUN_NODE; fi")
    flags = "--launcher", "local", "-H", "a:1,b:1,c:1,d:1", "-n", 2, "--max-restarts", 1
    job = pyrun.start(flags, program)
    for pid in job.until_ranks_report(2):
        os.kill(daemon_of(pid), signal.SIGTERM)
    job.until_output("Waiting", stream="stderr")
    (pyrun.cwd / "go").touch()
    assert job.finished().expect(0).lines[:2] == ["c", "d"]


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_job_is_not_launched_on_a_map_that_has_lost_a_node(pyrun, restarts):
    with resident(pyrun, pretend("a:1,b:1,c:1")) as universe:
        first = universe.nodes()["a"]["pid"]
        os.kill(first, signal.SIGSTOP)  # The launch waits for a port there.
        flags = "-n", 2, "--max-restarts", restarts, "--report", "report.json"
        job = universe.pyrun.start(flags, shell("echo $PYRUN_NODE"))
        job.until(lambda: universe.nodes()["b"]["used"])
        os.kill(first, signal.SIGKILL)
        result = job.finished().expect(0 if restarts else 125, "lost a")
        assert result.lines == ["b", "c"] * restarts


def test_a_job_that_restarts_keeps_its_slots(pyrun):
    attempt = "echo restarting >>order; echo up; until [ -e go ]; do sleep 0.05; done"
    with resident(pyrun, pretend("a:1")) as universe:
        program = shell(f"{attempt}; [ $PYRUN_RESTART_COUNT = 1 ]")
        restarting = universe.pyrun.start("--max-restarts", 1, "-np", 1, program)
        restarting.until_output("up")
        queued = universe.pyrun.start("-np", 1, shell("echo queued >>order"))
        queued.until_output("waiting", stream="stderr")
        (pyrun.cwd / "go").touch()
        for job in restarting, queued:
            job.finished().expect(0)
    assert (pyrun.cwd / "order").read_text().split() == ["restarting", "restarting", "queued"]


@pytest.mark.slow
def test_time_spent_suspended_is_no_stall(pyrun):
    program = python("""
        while not os.path.exists("go"):
            say("tick")
            time.sleep(0.5)
    """)
    job = pyrun.start("--stall-timeout", 3, "-np", 1, program)
    job.until_output("tick")
    everything = sorted(pyrun.survivors())
    for pid in everything:
        os.kill(pid, signal.SIGSTOP)
    pyrun.run("sleep", 4)
    for pid in everything:  # The head before the rank.
        os.kill(pid, signal.SIGCONT)
    job.until_output("tick", job.stdout.count("tick") + 2)
    (pyrun.cwd / "go").touch()
    job.finished().expect(0)
