"""A client on another host than its head, when one of them falls silent."""

import signal
import subprocess

import pytest

from support import processes
from support.programs import REPORT, REPORT_AND_WAIT, shell
from support.universes import Universe, resident
from support.waiting import until

IMPATIENT = "--heartbeat-timeout", 3


@pytest.fixture
def universe(cluster, pyrun):
    with resident(cluster.pyrun, "-H", "head:2", "--contact-file", "contact", IMPATIENT):
        yield Universe(pyrun.under(cluster.enter("node01")), "./contact")


@pytest.mark.parametrize("under_way", ["nothing", "input"])
def test_client_and_head_notice_that_the_others_host_is_gone(cluster, universe, under_way):
    job = universe.pyrun.start("-np", 1, REPORT_AND_WAIT, stdin=subprocess.PIPE)
    [pid] = job.until_ranks_report(1)
    cluster.cut("head")
    if under_way == "input":
        job.write("never acknowledged\n")
    job.finished().expect(125, "head", "lost")
    until(lambda: not processes.alive(pid), "the head to end the job")


def test_a_suspended_client_keeps_its_job(cluster, universe, tmp_path):
    flood = shell(f"{REPORT}; until [ -e go ]; do sleep 0.05; done; seq 2000000")
    job, _ = universe.running(flood)
    job.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    # The head gives up on a host that is cut off later, so the timeout has passed for both.
    other = Universe(cluster.pyrun.under(cluster.enter("node02")), "./contact")
    _, [pid] = other.running(REPORT_AND_WAIT)
    cluster.cut("node02")
    until(lambda: not processes.alive(pid), "the head to end the other job")
    job.send_signal(signal.SIGCONT)
    assert job.finished().expect(0).stdout.endswith("\n2000000\n")
