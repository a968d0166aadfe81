"""Nothing outlives a job, however it ends and whichever of our processes is killed."""

import os
import signal

import pytest

from support import processes
from support.programs import REPORT, python, shell
from support.ways import every_way, every_way_of_python, ways

# A child, a grandchild, and an orphan in a session of its own. All hold stdout, none takes a hint.
LITTER = """
    trap '' TERM HUP INT
    sleep 600 &
    sh -c 'sleep 600 & wait' &
    (setsid sh -c 'touch "detached$PYRUN_RANK"; exec sleep 600' &)
    until [ -e "detached$PYRUN_RANK" ]; do sleep 0.02; done
"""
LITTER_AND_WAIT = shell(f"{LITTER}{REPORT}; exec sleep 600")


@every_way
@pytest.mark.parametrize("status", [0, 3])
def test_children_in_the_background_neither_hold_us_nor_survive(pyrun, status):
    pyrun("--grace", 0.1, "-np", 2, shell(f"{LITTER}exit {status}")).expect(status)
    assert [pid for pid in pyrun.survivors() if "sleep" in processes.argv(pid)] == []
    pyrun.until_nothing_is_left()


@every_way_of_python
def test_a_daemon_that_python_forked_does_not_survive(pyrun):
    program = python("""
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                report()
                open(f"detached{rank}", "w").close()
                wait()
            os._exit(0)
        wait_for(f"detached{rank}")
    """)
    job = pyrun.start("--grace", 0.1, "-np", 2, program)
    job.finished().expect(0)
    assert not any(map(processes.alive, job.until_ranks_report(2)))


def test_a_child_that_forks_on_and_on_is_caught(pyrun):
    (pyrun.cwd / "hop").write_text("touch hopping; [ $1 -gt 0 ] && setsid sh hop $(($1 - 1)) &\n")
    pyrun.ok(
        "--grace", 0, "-np", 1, shell("sh hop 20000; until [ -e hopping ]; do sleep 0.02; done")
    )
    (pyrun.cwd / "hopping").unlink()
    pyrun.ok("-np", 1, "true")
    assert not (pyrun.cwd / "hopping").exists()


@every_way
def test_nothing_is_left_after_sigkill_of_pyrun(pyrun):
    job = pyrun.start("--grace", 0.1, "-np", 2, LITTER_AND_WAIT)
    job.until_ranks_report(2)
    job.send_signal(signal.SIGKILL)
    pyrun.until_nothing_is_left()


def test_nothing_is_left_after_sigkill_of_our_whole_process_group(pyrun):
    job = pyrun.start("--grace", 0.1, "-np", 2, LITTER_AND_WAIT)
    job.until_ranks_report(2)
    os.killpg(job.pid, signal.SIGKILL)
    pyrun.until_nothing_is_left()


@ways("plain", "nodes")
def test_nothing_is_left_after_sigkill_of_the_head(pyrun):
    job = pyrun.start("--grace", 0.1, "-np", 2, LITTER_AND_WAIT)
    job.until_ranks_report(2)
    [head] = [pid for pid in pyrun.survivors() if processes.parent(pid) == job.pid]
    os.kill(head, signal.SIGKILL)
    job.finished().expect(125, "head")
    pyrun.until_nothing_is_left()


@every_way
def test_nothing_is_left_after_sigkill_of_the_shepherd(pyrun):
    job = pyrun.start("--grace", 0.1, "-np", 2, LITTER_AND_WAIT)
    os.kill(processes.parent(job.until_ranks_report(2)[0]), signal.SIGKILL)
    job.finished().expect(125)
    pyrun.until_nothing_is_left()


def test_a_child_that_our_caller_left_us_is_not_ours_to_kill(pyrun):
    line = pyrun.line("-np", 1, "true")
    result = pyrun.run(shell(f"sleep 600 >/dev/null 2>&1 & echo $!; exec {line}")).expect(0)
    assert processes.alive(int(result.stdout))
    os.kill(int(result.stdout), signal.SIGKILL)
