"""Life in a batch job: every rank is in a step, and hears each of Slurm's signals once.

A site's Slurm signals either every process of a step, or only its task. Both kinds are tested.
"""

import json
import os
import re
import sys

import pytest

from support import processes
from support.batch import Batch
from support.programs import python, script, shell
from support.sweeps import JOURNAL, recorded
from support.waiting import until

SALLOC = "salloc", "--quiet"
# SIGTERM starts a save. Slurm's own SIGKILL comes after 5 s here.
LISTENER = python("""
    numbers = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if "MPI" in os.environ:
        from mpi4py import MPI
    report()
    end = float("inf")
    while time.time() < end and not os.path.exists("finish"):
        if heard := signal.sigtimedwait(numbers, 0.05):
            say(rank, "heard", signal.Signals(heard.si_signo).name)
            if heard.si_signo == signal.SIGTERM:
                end = min(end, time.time() + float(os.environ.get("SAVING", 2)))
    if "MPI" in os.environ:
        MPI.COMM_WORLD.barrier()
    say(rank, "saved")
    open(f"saved{rank}", "w").close()
""")


def _site(make_cluster, kind):
    cluster = make_cluster(4, slurm=kind)
    yield cluster
    cluster.run("head", "scancel", "--user=root")
    until(lambda: not cluster.run("head", "squeue", "-h"), "an empty queue")


@pytest.fixture(params=[True, "pgid"], ids=["all processes", "the task alone"])
def site(request, make_cluster):
    yield from _site(make_cluster, request.param)


@pytest.fixture
def slurm(make_cluster):
    yield from _site(make_cluster, True)


def listening(site, *flags, request=("-N2",), before="exec", program=LISTENER, ranks=2):
    batch = Batch(site.pyrun, request, f"{before} {site.pyrun.line(flags, program)}")
    batch.until_output(" pid ", ranks)
    return batch


def heard(log):
    return sorted(re.findall(r"^(\d) heard (\w+)", log, re.MULTILINE))


def each_once(*names, ranks=2):
    return sorted((str(rank), name) for rank in range(ranks) for name in names)


def ours(log):
    """pyrun's report, less what it says while it waits."""
    report = log[log.index("pyrun: ") :].splitlines()
    lines = (line for line in report if line.startswith(("pyrun: ", "  ")))
    return [line for line in lines if not re.search("Stopping the job|Waiting up to", line)]


@pytest.mark.parametrize("scope", [[], ["-b"], ["-f"]], ids=["steps", "script", "both"])
def test_each_rank_hears_a_signal_once_and_open_mpi_lives_on(site, openmpi, scope):
    program = [openmpi.python, *LISTENER[1:]]
    batch = listening(site, "-x", "MPI=1", program=program)
    names = "SIGUSR1", "SIGALRM", "SIGUSR2"
    for name in names:
        site.run("head", "scancel", *scope, "-s", name, batch.id)
        batch.until_output(name, 2)
    (site.pyrun.cwd / "finish").touch()
    log = batch.until_output("saved", 2)
    assert heard(log) == each_once(*names)
    assert "pyrun:" not in log


def test_a_signal_to_the_script_and_then_one_to_the_steps_are_two(site):
    batch = listening(site)
    for turn, scope in enumerate([["-b"], [], [], ["-b"]], 1):
        site.run("head", "scancel", *scope, "-s", "USR1", batch.id)
        batch.until_output("SIGUSR1", 2 * turn)
        site.run("head", "scancel", "-b", "-s", "USR2", batch.id)  # Which is held as long.
        batch.until_output("SIGUSR2", 2 * turn)
    assert heard(batch.output.read_text()) == each_once(*["SIGUSR1", "SIGUSR2"] * 4)


@pytest.mark.parametrize("hosts", [[], ["-H", "localhost"], ["-H", "localhost,node01"]])
def test_a_job_on_one_node_is_in_a_step_too(site, hosts):
    batch = listening(site, hosts, "-np", 1, request=["-N1", "-n2"], before="", ranks=1)
    site.run("head", "scancel", "-s", "INT", batch.id)
    batch.until_output("SIGINT")
    (site.pyrun.cwd / "finish").touch()
    assert heard(batch.until_output("saved")) == [("0", "SIGINT")]


def test_inside_a_step_there_is_no_new_one_and_a_signal_is_heard_once(site):
    batch = listening(site, "-np", 2, "--oversubscribe", request=["-N1"], before="exec srun")
    assert len(site.run("head", "squeue", "-hs", "-j", batch.id).splitlines()) == 2  # And batch.
    for name in "SIGUSR1", "SIGUSR2":
        site.run("head", "scancel", "-s", name, batch.id)
        batch.until_output(name, 2)
    site.run("head", "scancel", batch.id)
    log = batch.until_output("Slurm cancelled the job.\n")
    assert heard(log) == each_once("SIGUSR1", "SIGUSR2", "SIGTERM")


@pytest.mark.parametrize("how", [[], ["-s", "TERM"]], ids=["scancel", "scancel -s TERM"])
def test_a_cancelled_job_hears_one_sigterm_and_has_one_cause(site, how):
    batch = listening(site, "--max-restarts", 2, "--report", "report.json")
    site.run("head", "scancel", *how, batch.id)
    site.until_empty()
    log = batch.output.read_text()
    assert heard(log) == each_once("SIGTERM") and log.count("saved") == 2
    title, cause = ours(log)
    assert title == "pyrun: The job was ended by SIGTERM." and "Slurm cancelled the job" in cause
    report = json.loads((site.pyrun.cwd / "report.json").read_text())
    assert (report["status"], report["restarts"], len(report["failures"])) == (143, 0, 1)


@pytest.mark.parametrize("how", [[], ["-s", "TERM"]], ids=["scancel", "scancel -s TERM"])
def test_ranks_that_die_of_slurms_signal_are_not_blamed(site, how):
    batch = listening(site, program=shell('echo " pid "; exec sleep 600'))
    site.run("head", "scancel", *how, batch.id)
    site.until_empty()
    _, cause = ours(batch.output.read_text())
    assert "Slurm cancelled the job" in cause


def test_the_time_limit_is_heard_once_and_named(make_cluster):
    for site in _site(make_cluster, "pgid"):  # Where it signals all processes, it does so twice.
        batch = listening(site, request=["-N2", "-t5"])
        site.run("head", "scontrol", "update", f"jobid={batch.id}", "endtime=now+2")
        site.until_empty(timeout=90)
        log = batch.output.read_text()
        assert heard(log) == each_once("SIGTERM") and log.count("saved") == 2
        assert ours(log)[1:] == ["  Its time in Slurm ran out."]


def test_sigterm_as_a_warning_leaves_ranks_the_time_that_remains(slurm):
    batch = listening(slurm, "-x", "SAVING=4", request=["-N2", "-t10"])
    slurm.run("head", "scancel", "-s", "TERM", batch.id)
    log = batch.until_output("Waiting")
    assert re.search(r"Waiting up to 5\d\d s", log)
    assert "Ctrl-C" not in log and "KillWait" not in log


def test_a_cancelled_job_is_not_promised_more_time_than_slurm_gives(slurm):
    batch = listening(slurm, "--grace", "2m", "-x", "SAVING=600")
    slurm.run("head", "scancel", batch.id)
    batch.until_output("sooner if its KillWait is shorter")


def cancel_and_kill_the_script(site, batch):
    [head] = [pid for _, pid, _ in site.processes("node01") if processes.name(pid) == "pyrun-head"]
    command = processes.parent(head)
    site.run("head", "scancel", batch.id)
    batch.until_output("CANCELLED")
    processes.kill([command, head])  # As proctrack/cgroup does.
    site.until_empty()


@pytest.mark.parametrize("label", [[], ["--label"]], ids=["plain", "labelled"])
def test_ranks_save_and_say_so_though_slurm_has_killed_pyrun_with_the_script(site, label):
    batch = listening(site, label, before="")
    cancel_and_kill_the_script(site, batch)
    assert sorted(path.name for path in site.pyrun.cwd.glob("saved*")) == ["saved0", "saved1"]
    saved = [line for line in batch.output.read_text().splitlines() if line.endswith("saved")]
    assert sorted(saved) == [f"[{rank}] " * len(label) + f"{rank} saved" for rank in (0, 1)]


@pytest.mark.parametrize("redirect", ["", ">out"], ids=["the log", "a file"])
def test_ranks_last_lines_are_kept_where_slurm_kills_pyrun_and_not_its_head(make_cluster, redirect):
    for site in _site(make_cluster, "pgid"):
        batch = Batch(site.pyrun, ["-N2"], f"{site.pyrun.line(LISTENER)} {redirect}")
        out = site.pyrun.cwd / "out" if redirect else batch.output
        until(lambda out=out: out.exists() and out.read_text().count(" pid ") == 2, "both ranks")
        site.run("head", "scancel", batch.id)
        site.until_empty()
        log = out.read_text()
        assert heard(log) == each_once("SIGTERM") and log.count("saved") == 2


@pytest.mark.parametrize("before", ["", "trap : TERM;"], ids=["killed", "kept alive"])
def test_ranks_last_lines_reach_the_files_of_a_tee_that_slurm_has_ended(site, before):
    batch = Batch(site.pyrun, ["-N2"], f"{before} {site.pyrun.line(LISTENER)} 2>&1 | tee copy")
    batch.until_output(" pid ", 2)
    site.run("head", "scancel", batch.id)
    site.until_empty()
    for log in batch.output.read_text(), (site.pyrun.cwd / "copy").read_text():
        assert log.count("saved") == 2
        assert "Slurm cancelled the job" in log or not before


def test_the_log_says_where_the_files_are_that_a_killed_pyrun_did_not_fetch(site):
    batch = listening(site, "--ship", ".", before="mkdir in; cd in;")
    cancel_and_kill_the_script(site, batch)
    kept = re.findall(r"On (node\d+): .* kept in (\S+)", batch.output.read_text())
    found = {host: site.run(host, "ls", folder).split() for host, folder in kept}
    site.clear_tmp()
    assert found == {"node01": ["saved0"], "node02": ["saved1"]}


def test_so_it_does_where_slurm_spares_the_head(make_cluster):
    for site in _site(make_cluster, "pgid"):
        batch = listening(site, "--ship", ".", before="mkdir in; cd in;")
        site.run("head", "scancel", batch.id)
        site.until_empty()
        site.clear_tmp()
        assert batch.output.read_text().count("have been kept in") == 2


def test_a_killed_pyruns_ranks_leave_its_file_to_the_rest_of_the_script(slurm):
    script = f"{slurm.pyrun.line(LISTENER)} >out; echo next >out; sleep 600"
    Batch(slurm.pyrun, ["-N2"], script)
    out = slurm.pyrun.cwd / "out"
    until(lambda: out.exists() and out.read_text().count(" pid ") == 2, "both ranks")

    def heads():
        pids = (pid for _, pid, _ in slurm.processes("node01"))
        return [pid for pid in pids if processes.name(pid) == "pyrun-head"]

    processes.kill([processes.parent(*heads())])
    until(lambda: not heads(), "the head's exit")
    assert (slurm.pyrun.cwd / "saved1").exists() and out.read_text() == "next\n"


def test_a_file_that_has_taken_the_logs_name_gets_no_output(slurm):
    batch = Batch(slurm.pyrun, ["-N2"], f"{slurm.pyrun.line(LISTENER)} >out")
    out = slurm.pyrun.cwd / "out"
    until(lambda: out.exists() and out.read_text().count(" pid ") == 2, "both ranks")
    out.rename(out.with_name("moved"))
    out.touch()
    cancel_and_kill_the_script(slurm, batch)
    assert (slurm.pyrun.cwd / "saved1").exists() and out.read_text() == ""


def test_a_job_that_saves_and_exits_on_slurms_warning_is_not_restarted(site):
    program = shell("trap 'exit 3' USR1; echo ' pid '; sleep 600 & wait")
    batch = Batch(site.pyrun, ["-N2"], f"{site.pyrun.line('--max-restarts', 2, program)}; echo $?.")
    batch.until_output(" pid ", 2)
    site.run("head", "scancel", "-s", "USR1", batch.id)
    assert "Restart" not in batch.until_output("\n3.\n")


@pytest.mark.parametrize(
    ("how", "status"), [(["-s", "USR1"], 138), (["-s", "TERM"], 143), ([], 143)]
)
def test_a_sweeps_cases_that_exit_with_0_on_slurms_signal_are_left(site, how, status):
    program = shell("trap 'exit 0' TERM USR1; touch up{i}; sleep 600 & wait")
    line = site.pyrun.line("--journal", JOURNAL, "--sweep", "i=1..40", program)
    batch = Batch(site.pyrun, ["-N2"], f"trap : TERM; {line}; echo status $?")
    until(lambda: len(list(site.pyrun.cwd.glob("up*"))) >= 2, "two cases")
    site.run("head", "scancel", *how, batch.id)
    log = batch.until_output("status")
    assert "0 succeeded" in log and f"status {status}" in log
    assert not recorded(site.pyrun.cwd / JOURNAL)


def test_a_node_that_has_left_the_allocation_does_not_keep_the_others_from_starting(slurm):
    elastic = "--nnodes", "2:3", "--rdzv-conf", "last_call_timeout=1", "--nproc-per-node", 1
    lines = slurm.pyrun.line(elastic, "--no-python", WHERE), slurm.pyrun.line("--max-restarts", 1)
    text = "echo ready; until [ -e go ]; do sleep 0.1; done; {}; {} true; echo status $?"
    batch = Batch(slurm.pyrun, ["-N3", "--no-kill"], text.format(*lines))
    batch.until_output("ready")
    slurm.run("head", "scontrol", "update", "node=node03", "state=down", "reason=test")
    try:
        (slurm.pyrun.cwd / "go").touch()
        log = batch.until_output("status")
    finally:
        slurm.run("head", "scontrol", "update", "node=node03", "state=resume")
    assert "0 of 2 on node01" in log and "1 of 2 on node02" in log
    assert "No daemon started on node03" in log and "status 125" in log


def test_a_crashed_node_is_not_taken_for_a_missing_installation(slurm):
    line = slurm.pyrun.line("true")
    text = f"echo ready; until [ -e go ]; do sleep 0.1; done; {line}; echo status"
    batch = Batch(slurm.pyrun, ["-N3", "--no-kill"], text)
    batch.until_output("ready")
    slurm.crash("node03")
    (slurm.pyrun.cwd / "go").touch()
    log = batch.until_output("status\n")
    slurm.heal("node03")
    assert "srun failed" in log and "failed on node node03" in log and "Install" not in log


def test_a_warning_comes_before_the_allocation_ends(slurm):
    flags = "--timeout", "1h", "--warn-signal", "USR1@110"
    batch = listening(slurm, flags, request=["-N2", "-t2"])
    assert "110 s are left" in batch.until_output("heard SIGUSR1", 2)


def test_what_slurm_sets_for_the_step_wins_over_the_callers_variables(slurm):
    lines = "echo export VNI=$SLURMD_NODENAME; echo export GIVEN=step; echo unset GONE"
    prolog = script(slurm.pyrun.cwd / "prolog", lines)
    line = slurm.pyrun.line("-x", "GIVEN=user", shell('echo "$VNI $GIVEN ${GONE-unset} $OWN"'))
    text = f"SLURM_TASK_PROLOG={prolog} VNI=script GONE=1 OWN=own {line} | sort; echo done"
    log = Batch(slurm.pyrun, ["-N2"], text).until_output("done")
    assert log.splitlines() == ["node01 user unset own", "node02 user unset own", "done"]


def test_taskset_and_nice_still_hold_on_the_first_node(slurm):
    cpu = max(os.sched_getaffinity(0))
    line = slurm.pyrun.line(shell("nice; grep Cpus_allowed_list /proc/self/status"))
    batch = Batch(slurm.pyrun, ["-N1"], f"nice -n 3 taskset -c {cpu} {line}; echo done")
    niceness, _, allowed, _ = batch.until_output("done").split()
    assert (int(niceness), int(allowed)) == (os.nice(0) + 3, cpu)


@pytest.mark.parametrize(
    ("before", "why"),
    [
        ("PATH=/nowhere", "srun was not found"),
        ("PATH=$PWD:$PATH", "no munge here"),
        ("unshare --mount", "container"),
    ],
    ids=["missing", "broken", "container"],
)
def test_without_srun_a_job_on_one_node_goes_on_and_says_so(slurm, before, why):
    script(slurm.pyrun.cwd / "srun", "echo no munge here >&2; exit 1")
    line = slurm.pyrun.line("/bin/echo", "ran")
    log = Batch(slurm.pyrun, ["-N1"], f"{before} {line}; echo status $?").until_output("status")
    said, *rest = log.splitlines()
    assert "outside a Slurm step" in said and why in said
    assert rest == ["ran", "status 0"]


def test_a_job_that_may_restart_does_not_lose_no_kill(slurm, tmp_path):
    script(tmp_path / "srun", 'echo "$SLURM_EXTERNAL_LAUNCHER $*" >>calls; exec /usr/bin/srun "$@"')
    env = {"PATH": f"{tmp_path}:{slurm.pyrun.env['PATH']}", "SLURM_EXTERNAL_LAUNCHER": 1}
    for restarts in 0, 1:
        slurm.pyrun.under(SALLOC, "-N2").ok("--max-restarts", restarts, "true", env=env)
    plain, restarting = (tmp_path / "calls").read_text().splitlines()
    assert plain.startswith("1 ") and "--no-kill" not in plain
    assert restarting.startswith(" ") and "--no-kill" in restarting


WHERE = shell('echo "$PYRUN_RANK of $PYRUN_SIZE on $(hostname)"')


@pytest.mark.parametrize("flags", [["--standalone"], ["--nnodes", 1], ["-H", "localhost:2"]])
def test_copies_for_one_node_run_where_srun_put_them(slurm, flags):
    result = slurm.pyrun.under("srun", "-N2").ok(flags, "--nproc-per-node", 2, WHERE)
    assert result.lines == [f"{rank} of 2 on node0{node}" for rank in (0, 1) for node in (1, 2)]


@pytest.mark.parametrize("flags", [[], ["-H", "node01,node02"], ["-np", 1]])
@pytest.mark.parametrize("outside", [[], [SALLOC, "-N2"]], ids=["alone", "in an allocation"])
def test_copies_of_one_job_are_refused(slurm, flags, outside):
    result = slurm.pyrun.under(outside, "srun", "-N2")(flags, WHERE)
    assert result.expect(125, "task 0 of 2", "task 1 of 2", "Leave out srun").stdout == ""


def test_copies_behind_a_script_run_the_job_once_at_most(slurm):
    result = slurm.pyrun.under("srun", "-N2", shell('"$@"'))(WHERE).expect(125, "task 1 of 2")
    assert result.lines == ["0 of 2 on node01", "1 of 2 on node02"]


def test_the_python_api_in_each_task_stays_on_its_node_or_is_refused(slurm):
    srun = slurm.pyrun.under("srun", "-N2", sys.executable, "-c")
    alone = srun.run("import os, pyrun; print(*pyrun.call(lambda: os.uname()[1], np=1))")
    assert alone.expect(0).lines == ["node01", "node02"]
    spanning = srun.run("import pyrun; pyrun.run(['hostname'], nnodes=2)")
    assert spanning.expect(1, "task 1 of a Slurm step").lines == ["node01", "node02"]


def test_a_signal_that_the_script_passes_on_too_is_heard_once(site):
    line = site.pyrun.line(LISTENER)
    batch = Batch(site.pyrun, ["-N2"], f'{line} & trap "kill -USR1 $!" USR1; wait; wait; wait')
    batch.until_output(" pid ", 2)
    site.run("head", "scancel", "-f", "-s", "USR1", batch.id)
    batch.until_output("SIGUSR1", 2)
    (site.pyrun.cwd / "finish").touch()
    assert heard(batch.until_output("saved", 2)) == each_once("SIGUSR1")


@pytest.mark.parametrize("outside", ["sbatch", "salloc"])
def test_a_job_that_slurm_suspends_has_neither_lost_a_node_nor_stalled(site, outside):
    program = shell("echo job $SLURM_JOB_ID; until [ -e finish ]; do echo on; sleep 0.5; done")
    line = site.pyrun.line("--heartbeat-timeout", 4, "--stall-timeout", 4, program)
    text, log = f"{line} >log 2>&1; echo status $? >>log", site.pyrun.cwd / "log"
    log.touch()
    start = (
        [SALLOC, "-N2", shell(text)] if outside == "salloc" else ["sbatch", "-N2", "--wrap", text]
    )
    site.pyrun.spawn(start)
    read = log.read_text
    job = until(lambda: re.findall(r"job (\d+)", read())[1:], "the ranks", seen=read)[0]
    site.run("head", "scontrol", "suspend", job)
    site.run("head", "sleep", "10")
    site.run("head", "scontrol", "resume", job)
    so_far = read().count("on\n")
    until(lambda: read().count("on\n") > so_far + 6, "the ranks to go on", seen=read)
    (site.pyrun.cwd / "finish").touch()
    assert until(lambda: re.findall(r"status (\d+)", read()), "the end", seen=read) == ["0"]
