"""Stacks and `--check` on real hosts, which differ, refuse each other or fall silent."""

import json
import sys

import pytest

from support.hangs import DEADLOCK, SOLVER, groups_by_ranks, stacks_of, until_stacks
from support.programs import REPORT_AND_WAIT, python, shell


def rows(result, verdict):
    findings = json.loads(result.stdout)["findings"]
    return [(f["topic"], *sorted(f["hosts"])) for f in findings if f["verdict"] == verdict]


def test_stacks_are_merged_along_a_chain_of_hosts(cluster, tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)
    job = cluster.one_rank_each(4, "--fanout", 1).start("solver.py")
    stacks = until_stacks(cluster.pyrun, job, [0, 1, 3], [2], absent=[2])
    assert groups_by_ranks(stacks)[0, 1, 3]["hosts"] == ["node01", "node02", "node04"]
    assert stacks["waits"][0]["hosts"] == ["node03"]
    (tmp_path / "go").touch()
    job.finished().expect(0)


@pytest.mark.parametrize("flag", ["--timeout", "--stall-timeout"])
def test_a_time_limit_shows_the_ranks_of_every_host(cluster, flag):
    result = cluster.one_rank_each(3)(flag, 1, "sleep", 600)
    result.expect(124, "Where the ranks were", "ranks 0-2 on node[01-03]: sleep, sleeping")


def test_the_host_whose_rank_has_not_called_mpi_init_is_named(cluster, mpi):
    program = shell('[ $PYRUN_RANK = 1 ] && exec sleep 600; exec "$1"', mpi.compile(DEADLOCK))
    job = cluster.one_rank_each(2).start(program)
    [wait] = until_stacks(cluster.pyrun, job, absent=[1])["waits"]
    assert (wait["place"], wait["hosts"]) == ("MPI_Init", ["node02"])
    job.process.terminate()
    job.finished().expect(143)


def test_a_rank_that_exits_while_other_hosts_wait_fails_the_job(cluster):
    program = python("import pyrun\nif rank != 1: pyrun.init().barrier()")
    cluster.one_rank_each(3)(program).expect(1, "rank 1 on node02", "wait for it in a barrier")


def test_a_silent_host_is_named_and_the_others_are_shown(cluster):
    job = cluster.one_rank_each(3, "--heartbeat-timeout", 200).start(REPORT_AND_WAIT)
    job.until_ranks_report(3)
    cluster.cut("node02")
    stacks = stacks_of(cluster.pyrun, job)
    assert stacks["silent"] == ["node02"] and list(groups_by_ranks(stacks)) == [(0, 2)]
    cluster.heal("node02")
    job.process.terminate()
    job.finished().expect(143)


def test_like_hosts_fold_into_one_line_for_each_topic(cluster):
    result = cluster.one_rank_each(4, "--fanout", 2).ok("--check", "hostname")
    assert "node[01-04]: reachable" in result.stdout and "reaches every other" in result.stdout
    assert [line[:2] for line in result.stdout.splitlines()] == ["ok"] * 8 + ["", "No"]


def test_every_hosts_trouble_is_found_in_one_check(cluster):
    for host, program in ("node01", "true"), ("node02", "true"), ("node03", "false"):
        copy = f"mkdir /run/tmp/case; cp /bin/{program} /run/tmp/case/solver"
        cluster.change(host, copy, "rm -r /run/tmp/case")
    cluster.firewall("node02", "reject with tcp reset")
    job = "--check", "-H", f"{cluster.hosts(4)},nowhere", "--wdir", "/run/tmp/case", "./solver"
    assert rows(cluster.pyrun("--json", job).expect(125), "failed") == [
        ("hosts", "nowhere"),
        ("directory", "node04"),
        ("program", "node03"),
        ("network", "node02"),
    ]
    shown = cluster.pyrun(job).expect(125).stdout
    assert "node03: ./solver differs from that on node[01-02]." in shown
    assert "No other host can connect to node02: connection refused." in shown
    assert "`ssh nowhere true`" in shown and "4 problems" in shown


def test_hosts_without_pyrun_are_told_what_to_install(cluster):
    bare = f"{sys.executable} -S"
    result = cluster.one_rank_each(2)("--check", "--remote-python", bare, "true").expect(125)
    assert "node[01-02]: No daemon started" in result.stdout
    assert "Install pyrun-orte there" in result.stdout


def test_an_allocation_is_checked_through_srun(slurm):
    result = slurm.pyrun.under("salloc", "-N3").ok("--check", "--json", "true")
    assert ("network", "node01", "node02", "node03") in rows(result, "ok")
