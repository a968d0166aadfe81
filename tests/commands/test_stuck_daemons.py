"""A time limit or a signal ends the command even if a daemon does not answer."""

import json
import os
import signal
from contextlib import contextmanager, suppress

import pytest

from support import processes
from support.programs import REPORT_AND_WAIT
from support.universes import pretend, resident


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def daemon_of(rank):
    return processes.parent(processes.parent(rank))


@pytest.mark.slow
def test_sigterm_ends_the_client_of_a_stopped_resident_head(pyrun, tmp_path):
    with resident(pyrun) as universe, open("/dev/zero") as endless:
        head = universe.json("status")["pid"]
        job = universe.pyrun.start("-np", 1, "--report", "r.json", REPORT_AND_WAIT, stdin=endless)
        (rank,) = job.until_ranks_report(1)
        with stopped(head):
            job.send_signal(signal.SIGTERM)
            job.finished().expect(143, "no answer from the head", "pyorted stop --force")
            assert processes.state(head) == "T"
        job.until(lambda: not processes.alive(rank), "the head to end the job")
        universe.pyrun.ok("-np", 1, "true")
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["kind"] for each in report["failures"]] == ["interrupt", "node"]
    assert [each["state"] for each in report["ranks"]] == ["lost"]


@pytest.mark.slow
def test_the_time_limit_holds_with_a_stopped_resident_head(pyrun):
    with resident(pyrun) as universe:
        head = universe.json("status")["pid"]
        job, _ = universe.running("--timeout", 5, REPORT_AND_WAIT)
        with stopped(head):
            late = universe.pyrun.start("--timeout", 1, "-np", 1, "true")
            job.finished().expect(124, "time limit of 5 s", "no answer from the head")
            late.finished().expect(125, "no answer from the head", "in 6 s")


@pytest.mark.parametrize(("grace", "words"), [(25, "ended by SIGTERM"), (0, "has killed it")])
@pytest.mark.slow
def test_a_stopped_head_of_our_own_leaves_no_rank(pyrun, grace, words):
    job = pyrun.start("-np", 1, "--grace", grace, REPORT_AND_WAIT)
    with stopped(daemon_of(*job.until_ranks_report(1))):
        job.send_signal(signal.SIGTERM)
        job.finished().expect(143, words)
        pyrun.until_nothing_is_left()


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_stopped_node(pyrun):
    flags = *pretend("a,b"), "--heartbeat-timeout", 600, "--grace", 600
    job = pyrun.start(flags, "-np", 2, REPORT_AND_WAIT, terminal=(24, 200))
    on_a, on_b = job.until_ranks_report(2)
    with stopped(daemon_of(on_b)):
        job.write("\x03")
        job.until(lambda: not processes.alive(on_a), "the first Ctrl-C to arrive")
        job.write("\x03")
        job.until_output("a node does not answer")
        job.until(lambda: not job.running, "pyrun to end")
    assert job.finished().status == -signal.SIGINT
    pyrun.until_nothing_is_left()


@pytest.mark.slow
def test_the_time_limit_does_not_wait_for_a_stopped_nodes_heartbeat(pyrun):
    flags = *pretend("a,b"), "--heartbeat-timeout", 600, "--grace", 0, "--timeout", 5
    job = pyrun.start(flags, "-np", 2, REPORT_AND_WAIT)
    _, on_b = job.until_ranks_report(2)
    with stopped(daemon_of(on_b)):
        job.until(lambda: not job.running, "pyrun to end")
    job.finished().expect(124, "time limit of 5 s", "a node does not answer")
    pyrun.until_nothing_is_left()
