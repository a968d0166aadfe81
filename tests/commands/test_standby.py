"""--standby: which runs share daemons, and when those leave."""

import json
import os
import resource
import shutil
import signal
import socket
from contextlib import suppress
from subprocess import PIPE

import pytest

from pyrun.launcher.standby import surroundings
from pyrun.launcher.standby.short_way import SIZE
from pyrun.mappers.gpu_lists import GPU_LISTS, SCHEDULERS_JOB, ZE_HIERARCHY
from support import processes, standby
from support.imports import PROFILE_IMPORTS, assert_not_loaded, imported
from support.programs import REPORT, REPORT_AND_WAIT, python, shell
from support.universes import next_release, pretend, resident, until_told
from support.waiting import until

# A rank's parent is its shepherd, and that one's is the daemon.
DAEMON = shell("cut -d' ' -f4 /proc/$PPID/stat")


@pytest.fixture
def kept(pyrun):
    with standby.standing_by(pyrun) as runner:
        yield runner


def daemon(runner, *flags, **options):
    return int(runner.ok(*flags, "-np", 1, DAEMON, **options).stdout)


def universe_of(runner, head):
    listed = json.loads(runner.pyorted("status", "--json").expect(0).stdout)["universes"]
    return next(each for each in listed if each["pid"] == head)


def until_deputy(runner):
    until(lambda: len(standby.named(runner, "pyrun-deputy")) > 1, "a deputy")


def test_later_runs_use_the_daemons_of_the_first(kept, pyrun):
    first = daemon(kept)
    assert daemon(kept) == daemon(pyrun, env={"PYRUN_STANDBY": "1m"}) == first
    assert daemon(pyrun) != first
    assert daemon(pyrun, "--standby", 0, env={"PYRUN_STANDBY": "1m"}) != first
    assert standby.named(pyrun, "pyrun-head") == [first]


def test_the_daemons_leave_when_the_last_runs_time_is_over(kept, pyrun):
    first = daemon(kept, pretend("a,b"))
    assert daemon(pyrun, "--standby", 0.1, pretend("a,b")) == first
    pyrun.until_nothing_is_left()


def test_a_job_may_take_longer_than_the_time(pyrun):
    assert pyrun.ok("--standby", 0.01, "-np", 1, shell("sleep 0.3; echo done")).stdout == "done\n"
    pyrun.until_nothing_is_left()


def test_a_wrong_time_is_refused(pyrun):
    pyrun("true", env={"PYRUN_STANDBY": "soon"}).expect(125, "PYRUN_STANDBY", "5m")


def test_a_later_run_loads_next_to_nothing(kept):
    kept.ok("true")
    until_deputy(kept)
    loaded = imported(kept.ok("true", env=PROFILE_IMPORTS))
    assert_not_loaded(loaded, "pyrun.launcher.run", "msgpack", "socket", "threading")


def test_so_does_a_run_in_a_resident_universe(pyrun):
    with resident(pyrun) as universe:
        until_deputy(pyrun)
        result = universe.pyrun("-np", 1, shell("cat; exit 3"), input="hi", env=PROFILE_IMPORTS)
        assert result.expect(3).stdout == "hi"
        assert_not_loaded(imported(result), "pyrun.launcher.run")
    pyrun.until_nothing_is_left()


def test_a_run_has_nothing_of_the_first_callers(kept, tmp_path):
    (tmp_path / "sub").mkdir()
    show = shell('echo "${FIRST-unset} $SECOND $(pwd) $(umask) $(ulimit -Sn)"')
    kept.ok("true", env={"FIRST": 1})
    until_deputy(kept)
    script = f"umask 027; ulimit -Sn 200; cd sub; {kept.line('--tag-output', '-np', 1, show)}"
    result = kept.run(shell(script), env={"SECOND": 2}).expect(0)
    assert result.stdout == f"[1,0]<stdout>:unset 2 {tmp_path}/sub 0027 200\n"


def test_a_link_to_pyrun_keeps_the_meaning_of_its_name(kept, pyrun, tmp_path):
    pyrun.pyorted("links", "links").expect(0)
    (tmp_path / "train.py").write_text("import os; print(os.environ['LOCAL_WORLD_SIZE'])")
    kept.ok("true")
    until_deputy(kept)
    result = pyrun.run("links/torchrun", "train.py", env={"PYRUN_STANDBY": "1m"}).expect(0)
    assert result.stdout == "1\n"


def test_runs_at_the_same_time_do_not_wait_for_each_other(kept, tmp_path):
    for turn in "cold", "warm":
        jobs = [kept.start("-H", "localhost:2", until_told(turn)) for _ in range(3)]
        for job in jobs:
            job.until_ranks_report(2)
        (tmp_path / turn).touch()
        assert [job.finished().expect(0).stderr for job in jobs] == [""] * 3
        assert len(standby.named(kept, "pyrun-head")) == 3


@pytest.mark.slow
def test_other_hosts_or_options_get_other_daemons(kept):
    lines = [], pretend("a"), pretend("a,b"), (*pretend("a"), "--heartbeat-timeout", 30)
    first = [daemon(kept, line) for line in lines]
    assert len(set(first)) == len(lines)
    assert [daemon(kept, line) for line in lines] == first


@pytest.mark.parametrize(
    "wrapper",
    [
        ("unshare", "--mount"),
        ("unshare", "--cgroup"),
        ("setpriv", "--groups", "4242"),
        ("nice",),
        ("prlimit", f"--nofile={min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2000) - 1}"),
        ("env", "SLURM_JOB_ID=1", "SLURM_JOB_NODELIST=a", "SLURM_TASKS_PER_NODE=1"),
    ],
    ids=lambda wrapper: " ".join(wrapper[:2]).partition("=")[0],
)
@pytest.mark.slow
def test_a_caller_in_other_surroundings_passes_them_over(kept, tmp_path, wrapper):
    if not shutil.which(wrapper[0]) or kept.run(wrapper, "true").status:
        pytest.skip(f"{wrapper[0]} is not allowed here")
    first = daemon(kept, pretend("a"))
    until_deputy(kept)
    assert daemon(kept.under(*wrapper), pretend("a")) != first
    assert daemon(kept, pretend("a")) == first


@pytest.mark.parametrize("name", [*GPU_LISTS, ZE_HIERARCHY, "CUDA_DEVICE_ORDER", *SCHEDULERS_JOB])
def test_what_daemons_read_of_gpus_and_jobs_is_among_the_surroundings(monkeypatch, name):
    before = surroundings.fingerprint()
    monkeypatch.setenv(name, "other")
    assert surroundings.fingerprint() != before


def test_one_runs_gpu_list_does_not_reach_the_ranks_of_the_next(kept):
    program = "sh", "-c", "echo ${ZE_AFFINITY_MASK-all}"
    line = pretend("a"), "-np", 1, program
    assert kept.ok(line, env={"ZE_AFFINITY_MASK": "1"}).lines == ["1"]
    assert kept.ok(line).lines == ["all"]


def test_another_release_passes_them_over(kept):
    first = daemon(kept)
    other = next_release(kept, "pyrun", *standby.FLAGS, "-np", 1, DAEMON).finished().expect(0)
    assert int(other.stdout) != first == daemon(kept)


def test_a_caller_with_another_secret_does_not_get_the_daemons(kept, tmp_path):
    home = {"XDG_CONFIG_HOME": tmp_path / "config"}
    first = daemon(kept, env=home)
    assert daemon(kept, env=home) == first
    (tmp_path / "config/pyrun/secret").unlink()
    assert daemon(kept, env=home) != first


def test_a_deputy_hangs_up_on_a_wrong_proof(kept):
    kept.ok("true")
    until_deputy(kept)
    [where] = {
        word
        for pid in standby.named(kept, "pyrun-deputy")
        for word in processes.argv(pid)
        if "/deputy/" in word
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect("\0" + where)
        connection.sendall(bytes(SIZE))
        assert connection.recv(100)
        socket.send_fds(connection, [bytes(SIZE)], [0])
        with suppress(ConnectionResetError):
            assert connection.recv(100) == b""
    kept.ok("true")


def test_with_no_place_for_a_secret_it_is_a_plain_run(kept):
    kept("true", env={"XDG_CONFIG_HOME": "/dev/null/x"}).expect(0, "No daemons will stand by")
    kept.until_nothing_is_left()


def test_a_pyrun_inside_a_rank_leaves_nothing(kept, pyrun):
    result = pyrun.ok("-np", 1, kept.argv("-np", 1, "echo", "inner"))
    assert (result.stdout, result.stderr) == ("inner\n", "")
    pyrun.until_nothing_is_left()


def test_the_tools_see_and_stop_them(kept, pyrun):
    head = daemon(kept)
    found = universe_of(pyrun, head)
    assert found["standby"]
    assert "(standby)" in pyrun.pyorted("status", found["name"]).expect(0).stdout
    job = kept.start("-np", 1, REPORT_AND_WAIT)
    job.until_ranks_report(1)
    assert "running" in pyrun.pyorted("ps", "--universe", job.pid).expect(0).stdout
    pyrun.pyorted("stop", found["name"]).expect(0)
    job.finished().expect(143, "stopped")
    pyrun.until_nothing_is_left()


@pytest.mark.parametrize("victim", ["daemon", "pyrun-head", "pyrun-shepherd", "pyrun-deputy"])
@pytest.mark.slow
def test_a_run_works_whatever_was_killed_before_it(kept, victim):
    node = daemon(kept, pretend("a,b"))
    until_deputy(kept)
    pids = [node] if victim == "daemon" else standby.named(kept, victim)
    processes.kill(pids)
    until(lambda: not any(map(processes.alive, pids)), "their end")
    assert kept.ok(pretend("a,b"), "-np", 2, shell("echo $PYRUN_NODE")).lines == ["a", "b"]


def test_a_killed_run_takes_its_ranks_along_and_the_next_does_not_wait(kept):
    kept.ok("true")
    until_deputy(kept)
    job = kept.start("--grace", 3, "-np", 1, shell(f"trap '' TERM; {REPORT}; exec sleep 600"))
    [rank] = job.until_ranks_report(1)
    job.send_signal(signal.SIGKILL)
    assert kept.ok("-np", 1, "echo", "next").stdout == "next\n"
    until(lambda: not processes.alive(rank), "the rank's end")


def test_a_start_that_fails_leaves_nothing(kept):
    kept("--ssh-command", "false", "-H", "far", "true").expect(125, "far")
    kept.until_nothing_is_left()


def test_a_run_finds_no_entry_of_an_earlier_one(kept):
    program = python("""
        import pyrun
        say(pyrun.init().registry.increment("runs", "all", "count", lifetime="universe"))
    """)
    assert [kept.ok("-np", 1, program).stdout for _ in range(2)] == ["1\n"] * 2


@pytest.mark.slow
def test_mpi_programs_run_one_after_another(kept, mpi):
    code = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    for count in 2, 3, 2, 1:
        assert kept.ok("-np", count, mpi.python, "-c", code).lines == [str(count)] * count
    assert len(standby.named(kept, "pyrun-head")) == 1


@pytest.mark.slow
def test_a_pmix_host_is_kept_ready_and_is_not_missed_if_it_is_killed(kept, openmpi):
    def ready():
        return [pid for pid in kept.processes() if "pmix.host" in " ".join(processes.argv(pid))]

    job = "-np", 2, openmpi.python, "-c", "from mpi4py import MPI"
    kept.ok(job)
    second = kept.start(
        "-np", 1, openmpi.python, "-c", "from mpi4py import MPI; input('up\\n')", stdin=PIPE
    )
    second.until_output("up")
    used = set(ready())
    second.write("\n")
    second.finished().expect(0)
    [spare] = until(lambda: set(ready()) - used, "a spare")
    os.kill(spare, signal.SIGKILL)
    until(lambda: not processes.alive(spare), "its end")
    kept.ok(job)


def test_typing_is_left_to_the_shell_while_the_run_is_in_the_background(kept):
    kept.ok("true")
    until_deputy(kept)
    env = {"PS1": "ready> ", "HISTFILE": "/dev/null", "TERM": "dumb"}
    bash = kept.spawn("bash", "--norc", "--noediting", "-i", env=env, terminal=(24, 200))
    bash.write(kept.line("-np", 1, shell(f'{REPORT}; read line; echo "read [$line]"')) + " &\n")
    bash.until_ranks_report(1)
    bash.write("sleep 0.5\necho $((6 * 7))\n")
    bash.until_output("42")
    bash.write("fg\nmore\n")
    bash.until_output(r"read \[more\]")


def test_each_run_has_its_own_time_for_a_terminal_to_attach(kept):
    for seconds in 0.2, 0.3:
        result = kept("-np", 1, "--attach-timeout", seconds, python("breakpoint()\npass"))
        result.expect(124, f"Nobody attached in {seconds} s")
