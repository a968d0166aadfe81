"""A bare pyrun inside Slurm's allocations, and Slurm's ways of ending one."""

import pytest

from support import processes
from support.batch import Batch
from support.programs import EXAMPLES, REPORT, python, script, send_modes_output, shell
from support.waiting import until

WHERE = shell('echo "$PYRUN_RANK $PYRUN_NODE $(hostname)"')
SALLOC = "salloc", "--quiet"


def ranks_on(*numbers):
    return [f"{rank} node{number:02} node{number:02}" for rank, number in enumerate(numbers)]


@pytest.fixture
def pyrun_in_slurm(slurm):
    """A runner that cannot fall back on ssh, and that leaves no job in Slurm's queue."""
    yield slurm.pyrun.using("--ssh-args", "-o ProxyCommand=false")
    slurm.run("head", "scancel", "--user=root")
    until(lambda: not slurm.run("head", "squeue", "-h"), "an empty queue")


def test_the_mpich_example_runs_under_salloc(pyrun_in_slurm, mpich):
    result = pyrun_in_slurm.under(SALLOC, "-N4").ok(mpich.compile(EXAMPLES / "send_modes.c"))
    assert (result.stdout, result.stderr) == (send_modes_output(4), "")


def test_the_mpich_example_runs_under_sbatch(pyrun_in_slurm, mpich):
    line = pyrun_in_slurm.line(mpich.compile(EXAMPLES / "send_modes.c"))
    batch = Batch(pyrun_in_slurm, ["-N4"], f"{line}; echo status $?")
    assert batch.until_output("status") == send_modes_output(4) + "status 0\n"


def test_the_mpich_example_runs_inside_a_step_that_holds_every_cpu(pyrun_in_slurm, mpich):
    line = pyrun_in_slurm.line(mpich.compile(EXAMPLES / "send_modes.c"))
    first_task = shell(f'[ "$SLURM_PROCID" != 0 ] || exec {line}')
    result = pyrun_in_slurm.run(SALLOC, "-N4", "srun", "-N4", "-n4", first_task).expect(0)
    assert result.stdout == send_modes_output(4)


@pytest.mark.parametrize(
    ("request_", "nodes"),
    [
        ("-N3 -n7", [1, 1, 1, 1, 2, 2, 3]),
        ("-N2 -n3 -c2", [1, 1, 2]),
        ("-N2 -n4 : -N1 -n1", [1, 1, 1, 2, 3]),
    ],
    ids=["uneven", "cpus-per-task", "heterogeneous"],
)
def test_ranks_fill_the_allocation(pyrun_in_slurm, request_, nodes):
    assert pyrun_in_slurm.under(SALLOC, request_.split()).ok(WHERE).lines == ranks_on(*nodes)


def test_slurms_variables_describe_the_job_and_a_nested_run_has_the_allocation(pyrun_in_slurm):
    inner = pyrun_in_slurm.line(WHERE)
    counts = (
        "$SLURM_PROCID of $SLURM_NTASKS, $SLURM_NTASKS_PER_NODE a node, $OMP_NUM_THREADS threads"
    )
    program = shell(f'echo "{counts}"; [ $PYRUN_RANK = 0 ] || {inner}')
    salloc = pyrun_in_slurm.under(SALLOC, "-N3", "--ntasks-per-node=1", "-c4")
    result = salloc.ok("--nnodes", 1, "-n", 2, "--oversubscribe", program)
    ours = [f"{rank} of 2, 2 a node, 2 threads" for rank in (0, 1)]
    assert result.lines == sorted([*ours, *ranks_on(1, 2, 3)])


def test_a_heterogeneous_batch_job_uses_every_component(pyrun_in_slurm):
    line = pyrun_in_slurm.line(WHERE)
    batch = Batch(pyrun_in_slurm, ["-N2", ":", "-N1"], f"{line} | sort; echo done")
    assert batch.until_output("done").splitlines() == [*ranks_on(1, 2, 3), "done"]


def test_one_srun_starts_a_whole_tree_in_the_order_asked_for(pyrun_in_slurm, tmp_path):
    script(tmp_path / "srun", f'echo called >>{tmp_path}/calls; exec /usr/bin/srun "$@"')
    pyrun = pyrun_in_slurm.under(SALLOC, "-N4").using("--fanout", 1)
    path = f"{tmp_path}:{pyrun.env['PATH']}"
    result = pyrun.ok("-H", "node04,node02,node03", WHERE, env={"PATH": path})
    assert result.lines == ranks_on(4, 2, 3)
    assert (tmp_path / "calls").read_text() == "called\n"


def test_launcher_ssh_takes_the_allocation_without_srun(slurm, pyrun_in_slurm, tmp_path):
    script(tmp_path / "srun", "exit 1")
    path = f"{tmp_path}:{slurm.pyrun.env['PATH']}"
    result = slurm.pyrun.under(SALLOC, "-N2").ok("--launcher", "ssh", WHERE, env={"PATH": path})
    assert result.lines == ranks_on(1, 2)


def test_settings_meant_for_the_users_own_srun_do_no_harm(pyrun_in_slurm):
    settings = (
        "SLURM_EXPORT_ENV=NONE",
        "SLURM_LABELIO=1",
        "SLURM_STDINMODE=0",
        "SLURM_MPI_TYPE=pmi2",
        "SLURM_BCAST=/run/tmp/program",
        "SLURM_MEM_PER_CPU=10",  # With the next, from the job that submitted this one.
        "SLURM_MEM_PER_NODE=100",
    )
    result = pyrun_in_slurm.under(SALLOC, "-N2", "env", settings).ok(WHERE)
    assert (result.lines, result.stderr) == (ranks_on(1, 2), "")


@pytest.mark.parametrize(
    ("request_", "flags", "seen"),
    [
        (["-n3", "--gpus-per-task=1"], [], ["node01 0,1", "node01 0,1", "node02 0"]),
        (["--gpus=4"], ["-H", "node01"], ["node01 0,1"]),
    ],
    ids=["for each task", "in all"],
)
def test_ranks_see_all_the_gpus_of_their_node(pyrun_in_slurm, request_, flags, seen):
    program = shell('echo "$PYRUN_NODE $CUDA_VISIBLE_DEVICES"')
    assert pyrun_in_slurm.under(SALLOC, "-N2", request_).ok(flags, program).lines == seen


def test_ranks_do_not_see_the_daemons_step_as_their_own(pyrun_in_slurm):
    program = shell(
        'echo "${SLURM_PROCID:-$PYRUN_RANK}" "${SLURM_NTASKS:-4}" "${SLURM_JOB_ID:+job}"'
    )
    result = pyrun_in_slurm.under(SALLOC, "-N2", "-n4").ok(program)
    assert result.lines == [f"{rank} 4 job" for rank in range(4)]


def test_two_jobs_share_an_allocation_at_once(pyrun_in_slurm):
    meet = shell('touch "$1$PYRUN_RANK"; until [ -e a1 -a -e b1 ]; do sleep 0.05; done')
    both = f"{pyrun_in_slurm.line(meet, 'a')} & {pyrun_in_slurm.line(meet, 'b')} && wait $!"
    pyrun_in_slurm.run(SALLOC, "-N2", shell(both)).expect(0)


def test_a_failing_rank_is_named_without_noise_from_srun(pyrun_in_slurm):
    program = shell("[ $PYRUN_RANK = 1 ] && exit 3; exec sleep 600")
    result = pyrun_in_slurm.under(SALLOC, "-N2")(program).expect(3, "rank 1", "node02")
    assert "srun" not in result.stderr


def test_sruns_own_words_explain_a_failed_start(pyrun_in_slurm):
    expired = pyrun_in_slurm.under(SALLOC, "-N2", "env", "SLURM_JOB_ID=99999", "SLURM_JOBID=99999")
    expired("true").expect(125, "node[01-02]", "srun", "Invalid job id")


def test_a_missing_interpreter_is_named(pyrun_in_slurm):
    result = pyrun_in_slurm.under(SALLOC, "-N2")("--remote-python", "/no/such/python", "true")
    result.expect(125, "node[01-02]", "/no/such/python")


# Detaches a child, which Slurm alone would not find here, and saves its work on SIGTERM.
SAVER = python("""
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.3)
        open(f"saved{rank}", "w").close()
        os._exit(0)
    os.system("setsid sleep 600 >/dev/null 2>&1 &")
    signal.signal(signal.SIGTERM, save)
    say("job", os.environ["SLURM_JOB_ID"])
    report()
    wait()
""")


def check_a_clean_end(slurm, said):
    slurm.until_empty(timeout=90)
    assert sorted(path.name for path in slurm.pyrun.cwd.glob("saved*")) == ["saved0", "saved1"]
    assert "Traceback" not in said()


def test_scancel_ends_a_job_under_salloc_cleanly(slurm, pyrun_in_slurm):
    job = pyrun_in_slurm.under(SALLOC, "-N2").start(SAVER)
    job.until_ranks_report(2)
    slurm.run("head", "scancel", job.until_output(r"job (\d+)")[0])
    assert job.finished().status != 0
    check_a_clean_end(slurm, lambda: job.stderr)


def test_scancel_ends_a_batch_job_cleanly(slurm, pyrun_in_slurm):
    batch = Batch(pyrun_in_slurm, ["-N2"], f"exec {pyrun_in_slurm.line(SAVER)}")
    batch.until_output(" pid ", 2)
    slurm.run("head", "scancel", batch.id)
    check_a_clean_end(slurm, batch.output.read_text)


def test_the_time_limit_ends_a_batch_job_cleanly(slurm, pyrun_in_slurm):
    batch = Batch(pyrun_in_slurm, ["-N2", "-t5"], f"exec {pyrun_in_slurm.line(SAVER)}")
    batch.until_output(" pid ", 2)
    slurm.run("head", "scontrol", "update", f"jobid={batch.id}", "endtime=now+2")
    check_a_clean_end(slurm, batch.output.read_text)
    assert "TIME LIMIT" in batch.output.read_text()


def test_a_cut_node_ends_the_job_though_slurm_notices_nothing(slurm, pyrun_in_slurm):
    pyrun = pyrun_in_slurm.under(SALLOC, "-N2").using("--heartbeat-timeout", 4)
    job = pyrun.start(shell(f"{REPORT}; exec sleep 600"))
    pids = job.until_ranks_report(2)
    slurm.cut("node02")
    job.until_output("node02", stream="stderr")
    job.until(lambda: not any(map(processes.alive, pids)), "the ranks to die")
    slurm.heal("node02")
    job.finished().expect(125)


def test_runs_that_crowd_the_first_node_are_told_of_the_queue(slurm):
    line = slurm.pyrun.line
    first = line("-n", 4, "sh", "-c", "touch up; until [ -e done ]; do sleep 0.05; done")
    script = (
        f"{first} & until [ -e up ]; do sleep 0.05; done; {line('-n', 4, 'touch', 'done')}; wait"
    )
    result = slurm.pyrun.run(["salloc", "-N3", "--ntasks-per-node=4", "sh", "-c", script])
    result.expect(0, "node01", "node[02-03] idle", "pyorted start")
    assert result.stderr.count("Another pyrun") == 1
