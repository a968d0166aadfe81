"""Resident universes on real hosts: over ssh, under Slurm and as a service."""

import os
import signal

import pytest

from support import processes
from support.programs import REPORT_AND_WAIT, shell
from support.runner import BIN
from support.universes import Universe, new_name, resident, until_told
from support.waiting import until

HOSTNAMES = "-ppn", 1, "hostname"
IMPATIENT = "--heartbeat-timeout", 4


def test_a_crashed_host_fails_only_the_jobs_on_it(cluster, tmp_path):
    with resident(cluster.pyrun, "-H", "node01:2,node02:2") as universe:
        safe, _ = universe.running("-H", "node01", until_told("go"))
        struck, pids = universe.running(REPORT_AND_WAIT, ranks=2)
        cluster.crash("node02")
        struck.finished().expect(125, "node02")
        assert not any(map(processes.alive, pids))
        assert universe.pyrun.ok(HOSTNAMES).lines == ["node01"]
        (tmp_path / "go").touch()
        safe.finished().expect(0)


def test_a_host_that_was_cut_off_rejoins_empty(cluster):
    with resident(cluster.pyrun, "-H", "node01:1,node02:1", IMPATIENT) as universe:
        job, pids = universe.running("-H", "node01", REPORT_AND_WAIT)
        cluster.cut("node01")
        job.finished().expect(125, "node01")
        until(lambda: not processes.alive(*pids), "the rank to end")
        cluster.heal("node01")
        universe.until_states(node01="up", node02="up")
        assert universe.pyrun.ok(HOSTNAMES).lines == ["node01", "node02"]


@pytest.mark.parametrize("fault", ["daemon", "host"])
def test_under_slurm_it_takes_the_allocation_and_outlasts_a_node(slurm, tmp_path, fault):
    name = new_name()
    start = BIN / "pyorted", "start", name, "--ssh-args", "-o ProxyCommand=false"
    script = shell('"$@" && until [ -e over ]; do sleep 0.05; done', *start)
    allocation = slurm.pyrun.spawn("salloc", "--quiet", "--no-kill", "-N3", "-n6", script)
    allocation.until_output("6 slots on 3 nodes")
    universe = Universe(slurm.pyrun, name)
    try:
        safe, _ = universe.running("-H", "node01", until_told("go"))
        struck, _ = universe.running("-H", "node02", REPORT_AND_WAIT)
        if fault == "daemon":
            os.kill(universe.nodes()["node02"]["pid"], signal.SIGKILL)
        else:
            slurm.crash("node02")
        struck.finished().expect(125, "node02")
        assert universe.pyrun.ok(HOSTNAMES).lines == ["node01", "node03"]
        (tmp_path / "go").touch()
        safe.finished().expect(0)
    finally:
        universe.tool("stop")
        (tmp_path / "over").touch()
        allocation.finished()


def test_a_universe_ends_with_its_allocation(slurm):
    name = new_name()
    slurm.pyrun.run("salloc", "--quiet", "-N2", BIN / "pyorted", "start", name).expect(0)
    slurm.until_empty()
    slurm.pyrun.pyorted("status", name).expect(125, "no universe")


def test_a_service_needs_no_ssh_and_takes_jobs_from_another_host(cluster, pyrun):
    serve = BIN / "pyorted", "serve"
    head = cluster.pyrun.spawn(serve, "--contact-file", "contact", "--head-only")
    head.until_output("is ready", stream="stderr")
    for host in "node01", "node02":
        pyrun.under(cluster.enter(host)).spawn(serve, "--join", "contact")
    head.until_output("Joined", 2, stream="stderr")

    universe = Universe(pyrun.under(cluster.enter("node03")), "contact")
    assert universe.pyrun.ok(HOSTNAMES).lines == ["node01", "node02"]
    assert universe.pyrun.ok("-np", 1, "cat", input="typed\n").stdout == "typed\n"
    job, pids = universe.running(REPORT_AND_WAIT)
    job.send_signal(signal.SIGKILL)
    until(lambda: not processes.alive(*pids), "the rank to end")
