"""pyorted's tools with --slurm-job: on the login node, for a job whose head is on another."""

import json
import os
import re
import signal
import sys

import pytest

from support.batch import Batch
from support.programs import REPORT, python, script, shell
from support.runner import BIN
from support.waiting import until


@pytest.fixture
def site(make_cluster):
    cluster = make_cluster(4, slurm=True)
    yield cluster
    cluster.run("head", "scancel", "--user=root")
    cluster.run("head", "scancel", "--user=nobody")
    until(lambda: not cluster.run("head", "squeue", "-h"), "an empty queue")


def steps_of(site, job):
    return site.run("head", "squeue", "-h", "--steps", f"--jobs={job}", "-o", "%j").split()


def test_the_tools_reach_a_batch_job_and_leave_it_running(site):
    pyrun = site.pyrun
    stuck = python("""
        def exchange_halo():
            report()
            wait_for("finish")
        exchange_halo()
        say("done")
    """)
    batch = Batch(pyrun, ["-N2", "-w", "node02,node03"], pyrun.line(stuck))
    batch.until_output(" pid ", 2)
    there = "--slurm-job", batch.id

    pyrun.pyorted("stack").expect(125, "No universe of yours", "--slurm-job ID")
    assert "--slurm-job ID" in pyrun.pyorted("ps").expect(0).stdout

    stacks = pyrun.pyorted("stack", *there, env={"PYRUN_UNIVERSE": "other"}).expect(0)
    assert "exchange_halo" in stacks.stdout and "node[02-03]" in stacks.stdout
    assert stacks.stderr == ""

    # A shell's loop keeps its input.
    listing = pyrun.run(shell('"$@" && cat >&2', BIN / "pyorted", "ps", "--json", there), input="x")
    (job,) = json.loads(listing.expect(0).stdout)["jobs"]
    assert [rank["host"] for rank in job["ranks"]] == ["node02", "node03"]
    assert listing.stderr == "x"

    refused = pyrun.pyorted("stack", 7, *there).expect(125, "There is no job 7")
    assert "srun" not in refused.stderr

    around = shell('stty -g; "$@"; echo "status $?"; stty -g', BIN / "pyorted", "top", there)
    top = pyrun.spawn(around, terminal=(24, 80))
    top.until_output(r"Nodes: 2 of 2 up[\s\S]*node03")
    top.write("q")
    shown = top.finished().expect(0).stdout
    assert "status 0" in shown and shown.split()[0] == shown.split()[-1]

    top = pyrun.spawn(BIN / "pyorted", "top", there, terminal=(24, 80))
    top.until_output("Nodes: 2 of 2 up")
    top.send_signal(signal.SIGTERM)
    top.finished().expect(128 + signal.SIGTERM)
    until(lambda: "pyorted" not in steps_of(site, batch.id), "the tool's step to end")

    top = pyrun.spawn(BIN / "pyorted", "top", "--ranks", there, terminal=(24, 80))
    top.until_output(r"SLEEP%[\s\S]* node03 ")
    (pyrun.cwd / "finish").touch()
    batch.until_output("done", 2)
    assert "has ended" in top.finished().stdout
    until(lambda: not site.run("head", "squeue", "-h"), "the job's end")
    pyrun.pyorted("ps", *there).expect(125, f"Slurm job {batch.id} has ended (COMPLETED)")


def test_a_breakpoint_in_a_batch_job_is_joined_by_the_command_in_its_log(site):
    pyrun = site.pyrun
    program = python("""
        secret = 6 * rank + 36
        if rank == 1: breakpoint()
        say("done")
    """)
    batch = Batch(pyrun, ["-N2", "--array=7"], pyrun.line(program))
    log = batch.until_output("pyorted attach")
    (words,) = re.findall(rf"pyorted (attach --slurm-job {batch.id}_7 1 1)", log)
    pdb = pyrun.spawn(BIN / "pyorted", words.split(), terminal=(24, 80))
    pdb.until_output("Pdb")
    pdb.write("p secret * 100\r")
    pdb.until_output("4200")
    pdb.write("continue\r")
    pdb.finished()
    batch.until_output("done", 2)


def test_the_tasks_of_an_array_that_share_a_node_are_told_apart(site):
    pyrun = site.pyrun
    line = pyrun.line(shell(f"{REPORT}; exec sleep 600")).replace(" ", ' --name "task$T" ', 1)
    request = ["--array=1-2", "-n1", "-w", "node01", "--open-mode=append"]
    batch = Batch(pyrun, request, f"T=$SLURM_ARRAY_TASK_ID; {line}")
    batch.until_output(" pid ", 2)

    for task in 1, 2:
        listing = pyrun.pyorted("ps", "--json", "--slurm-job", f"{batch.id}_{task}").expect(0)
        assert [job["title"] for job in json.loads(listing.stdout)["jobs"]] == [f"task{task}"]
    pyrun.pyorted("stack", "--slurm-job", batch.id).expect(
        125, "is an array", f"{batch.id}_1, {batch.id}_2"
    )


def test_under_salloc_the_head_is_found_on_the_login_node(site):
    job = site.pyrun.under("salloc", "-N1").start(shell(f"{REPORT}; exec sleep 600"))
    (pid,) = job.until_ranks_report(1)
    number = re.search(r"allocation (\d+)", job.stderr)[1]
    assert str(pid) in site.pyrun.pyorted("ps", "--slurm-job", number).expect(0).stdout
    os.kill(pid, signal.SIGKILL)
    job.finished()


def test_a_job_that_cannot_be_looked_into_says_why(site):
    pyrun = site.pyrun

    def stack(job, **options):
        return pyrun.pyorted("stack", "--slurm-job", job, **options)

    held = Batch(pyrun, ["--hold"], "true", "held")
    stack(held.id).expect(125, "has not started: it is pending (JobHeldUser)")
    foreign = Batch(pyrun, ["--hold", "--uid=nobody", "--chdir=/"], "true", "foreign")
    stack(foreign.id).expect(125, "belongs to nobody")
    stack(999999).expect(125, "Slurm knows no job 999999")
    for word in "", "1,2", "-1", "12_[1-3]":
        stack(word).expect(125, "--slurm-job cannot be", "1234_7")
    stack(1, env={"PATH": os.path.dirname(sys.executable)}).expect(125, "needs Slurm's squeue")

    other = Batch(pyrun, ["-w", "node04"], "echo begun; exec sleep 600", "other")
    other.until_output("begun")
    stack(other.id).expect(125, f"No pyrun is running in Slurm job {other.id}", "node04")

    # As at a site that limits the steps of a job.
    (pyrun.cwd / "bin").mkdir()
    script(pyrun.cwd / "bin/srun", "echo 'srun: error: Step limit reached' >&2; exit 1")
    stack(other.id, env={"PATH": f"{pyrun.cwd}/bin:{pyrun.env['PATH']}"}).expect(
        125, "Cannot run pyorted on node04", "Step limit reached"
    )
