"""One copy of pyrun on each of several real hosts, with no ssh; and ranges of nodes with it."""

import os
import signal
from pathlib import Path

import pytest

from support.copies import ATTEMPT, ELASTIC, SECRET, crash, on, results, static
from support.mpi_checks import CHECKS, QUICK, sum_of
from support.programs import RANK_AND_NODE, python, shell

THREE = "node01", "node02", "node03"


def test_mpi_needs_no_ssh_and_no_shared_home(cluster, mpi, tmp_path):
    flags, program = static(cluster.pyrun, 3, "node01").flags, mpi.compile(CHECKS)
    copies = []
    for rank, host in enumerate(THREE):
        env = QUICK | SECRET | {"XDG_CONFIG_HOME": tmp_path / host}
        line = flags, "--node-rank", rank, "--nproc-per-node", rank + 1, program, "allreduce"
        copies.append(on(cluster, host).start(line, env=env))
    assert [each.expect(0).stdout for each in results(copies)] == [sum_of(6), "", ""]


def test_the_head_may_resolve_late_and_be_on_another_interface(cluster):
    add, remove = (f"ip address {verb} 10.77.0.102/24 dev eth0" for verb in ("add", "del"))
    cluster.change("node02", add, remove)
    line = ELASTIC, "--nnodes", 2, "--rdzv-endpoint", "late.test", RANK_AND_NODE
    copies = [on(cluster, host).start(line) for host in THREE[:2]]
    for copy in copies:
        copy.until_output(
            r"Waiting for the head at late.test:29400 \(", stream="stderr", timeout=60
        )
    for host in THREE[:2]:
        hosts = (cluster.folder / host / "hosts").read_text()
        cluster.write(host, "hosts", f"{hosts}10.77.0.102 late.test\n")
    assert [each.expect(0).stdout for each in results(copies)] == ["1 node01\n", "0 node02\n"]


def test_a_second_node_rank_0_is_told_though_it_came_first(cluster):
    line = static(cluster.pyrun, 2, "node01").flags, "--node-rank", 0, "true"
    wrong = on(cluster, "node02").start(line)
    wrong.until_output("Missing: node rank 1", stream="stderr")
    on(cluster, "node01").start(line)
    wrong.finished().expect(125, "Two copies have node rank 0", "node01", "node02")


def test_a_tool_on_another_node_is_sent_to_the_head(cluster):
    flags = static(cluster.pyrun, 2, "node01").flags
    copies = [on(cluster, THREE[n]).start(flags, "--node-rank", n, ATTEMPT) for n in (0, 1)]
    copies[1].until_output("attempt 0")
    on(cluster, "node02").pyorted("stack").expect(125, "on the head's host")
    assert "on the head's host" in on(cluster, "node02").pyorted("ps").expect(0).stdout
    (cluster.pyrun.cwd / "finish").touch()
    assert [each.status for each in results(copies)] == [0, 0]
    on(cluster, "node02").pyorted("stack").expect(125, "No universe of yours")


def test_without_restarts_the_loss_of_the_head_ends_the_job(cluster):
    flags = static(cluster.pyrun, 2, "node01").flags
    copies = [on(cluster, THREE[n]).start(flags, "--node-rank", n, ATTEMPT) for n in (0, 1)]
    copies[1].until_output("attempt 0")
    crash(cluster, "node01")
    assert "saved" in copies[1].finished().expect(125, "head at node01", "lost").stdout


def test_a_replaced_node_costs_a_fixed_job_one_restart(cluster):
    flags = static(cluster.pyrun, 2, "node01").flags, "--max-restarts", 1, "--heartbeat-timeout", 4
    head, first = (on(cluster, THREE[n]).start(flags, "--node-rank", n, ATTEMPT) for n in (0, 1))
    first.until_output("attempt 0")
    cluster.cut("node02")  # The head has yet to notice when the replacement comes.
    second = on(cluster, "node03").start(flags, "--node-rank", 1, ATTEMPT)
    second.until_output("attempt 1 rank 1 of 2 counted 1")
    (cluster.pyrun.cwd / "finish").touch()
    head.finished().expect(0, "lost node02", "Restart 1 of 1")
    cluster.crash("node02")


class TestSrun:
    @pytest.fixture
    def srun(self, slurm):
        return slurm.pyrun.under("srun", "-N3", "--ntasks-per-node=1", "--cpus-per-task=2")

    def test_a_bare_line_finds_the_rest(self, srun):
        program = shell("echo $RANK $WORLD_SIZE $SLURM_PROCID $SLURM_NTASKS $PYRUN_NODE")
        expected = [f"{rank} 6 {rank} 6 {THREE[rank // 2]}" for rank in range(6)]
        assert srun.ok("--nproc-per-node", 2, program).lines == expected

    def test_mpi(self, srun, mpi):
        assert srun.ok("-N", 2, mpi.compile(CHECKS), "allreduce", env=QUICK).stdout == sum_of(6)

    def test_a_node_rank_that_the_script_filled_in_too_early_fails_at_once(self, srun):
        flags = "--nnodes", 3, "--node-rank", 0, "--master-addr", "node01"
        result = srun(flags, "true").expect(125, "Two copies have node rank 0", "leave it out")
        assert "Gave up" not in result.stderr

    @pytest.mark.parametrize("name", ["USR1", "TERM"])
    def test_each_rank_hears_a_signal_of_slurms_once(self, slurm, srun, name):
        program = python(f"""
            signal.signal(signal.SIG{name}, lambda *_: say("heard", rank))
            say("job", os.environ["SLURM_JOB_ID"])
            wait_for("go")
        """)
        job = srun.start("--nproc-per-node", 1, program)
        number, *_ = job.until_output(r"job (\d+)", 3)
        slurm.run("head", "scancel", f"--signal={name}", number)
        job.until_output("heard", 3)
        slurm.run("head", "sleep", "1.5")  # A second one would have come by now.
        (srun.cwd / "go").touch()
        result = job.finished().expect(143 if name == "TERM" else 0)
        assert result.stdout.count("heard") == 3


def test_a_range_over_ssh_goes_on_without_a_host_and_takes_it_back(cluster):
    cluster.crash("node03")
    job = cluster.pyrun.start("-H", cluster.hosts(3), "--nnodes", "2:3", "-N", 1, ATTEMPT)
    job.until_output("attempt 0 rank . of 2", 2)
    cluster.heal("node03")
    job.until_output("attempt 1 rank 2 of 3 counted 0 on node03")
    crash(cluster, "node01")
    job.until_output("attempt 2 rank 0 of 2 counted 0 on node03")
    job.until_output("attempt 2 rank 1 of 2 counted 0 on node02")
    job.until_output("attempt 3 rank 2 of 3 counted 0 on node01")
    (cluster.pyrun.cwd / "finish").touch()
    job.finished().expect(0, "Going on with the other hosts", "node03 has joined", "lost node01")


def test_a_range_under_slurm_goes_on_when_a_node_leaves(slurm):
    pyrun = slurm.pyrun.under("salloc", "--quiet", "-N3", "--no-kill")
    job = pyrun.start("--nnodes", "2:3", "-N", 1, ATTEMPT)
    job.until_output("attempt 0", 3)
    daemons = [pid for _, pid, _ in slurm.processes("node02") if is_daemon(pid)]
    os.kill(daemons[0], signal.SIGTERM)
    job.until_output("attempt 1 rank 1 of 2 counted 0 on node03")
    (pyrun.cwd / "finish").touch()
    assert job.finished().expect(0).stdout.count("saved") == 3


def is_daemon(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip() == "pyrun-node"
