"""Jobs that hang: their stacks, on request and before a time limit, and whom others wait for."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.hangs import DEADLOCK, SOLVER, groups_by_ranks, stacks_of, until_stacks
from support.needs import need, need_program
from support.programs import REPORT_AND_WAIT, python, script, shell
from support.runner import BIN
from support.waiting import until
from support.ways import ways

TWO_NODES = ["--launcher", "local", "-H", "a,b", "-ppn", 2]


@pytest.fixture
def solver(tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)
    return "solver.py"


@pytest.fixture
def tools(tmp_path):
    """A folder to be a job's whole PATH. Its py-spy is refused, as on a host without ptrace."""
    (tmp_path / "tools").mkdir()
    script(tmp_path / "tools/py-spy", "echo 'Permission Denied: Try running again' >&2; exit 1")
    return tmp_path / "tools"


def need_ptrace():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    allowed = os.geteuid() == 0 or not scope.exists() or scope.read_text() == "0\n"
    need(allowed, "ptrace is forbidden")


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.mark.slow
def test_the_odd_rank_stands_out_and_the_job_runs_on(pyrun, solver, tmp_path):
    job = pyrun.start(TWO_NODES, solver)
    stacks = until_stacks(pyrun, job, [0, 1, 3], [2], absent=[2])
    assert [frame["source"] for frame in groups_by_ranks(stacks)[2,]["frames"]] == [
        "main()",
        "load(me)",
        'while me.rank == 2 and not os.path.exists("go"): time.sleep(0.05)',
    ]
    shown = pyrun.pyorted("stack", "-u", job.pid, 1).expect(0).stdout
    crowd, odd, verdict = shown.split("\n\n")[1:]
    assert crowd.startswith("  ranks 0-1,3 on a,b: python") and crowd.endswith("me.barrier()")
    assert odd.startswith("  rank 2 on b: python") and "solver.py:4 in load" in odd
    assert verdict == "  Rank 2 on b has not reached the barrier, where others wait.\n"
    (tmp_path / "go").touch()
    assert job.finished().expect(0).stderr == ""


def test_py_spy_finds_python_behind_a_shell_with_its_threads(pyrun):
    need((BIN / "py-spy").exists(), "py-spy is not installed")
    need_ptrace()
    program = python("""
        import threading
        def helper(): report(); wait()
        threading.Thread(target=helper, daemon=True).start()
        wait()
    """)
    job = pyrun.start("-np", 1, shell('"$@"; exit $?', *program))
    [pid] = job.until_ranks_report(1)
    [group] = stacks_of(pyrun, job)["groups"]
    assert (group["tool"], group["pid"]) == ("py-spy", pid)
    assert group["frames"][0]["function"] == "<module>"
    assert [thread[0]["function"] for thread in group["threads"]] == ["helper"]


def test_without_ptrace_faulthandler_serves_and_stderr_stays_the_ranks_own(pyrun, tools, tmp_path):
    program = python("""
        def chatter():
            number = 0
            while not os.path.exists("go"):
                os.write(2, b"line %d\\n" % number); number += 1; time.sleep(0.005)
        report(); chatter()
    """)
    job = pyrun.start("-np", 1, program, env={"PATH": tools})
    job.until_output("line 0", stream="stderr")
    [group] = stacks_of(pyrun, job)["groups"]
    assert group["tool"] == "faulthandler"
    assert [frame["function"] for frame in group["frames"]][:2] == ["<module>", "chatter"]
    (tmp_path / "go").touch()
    lines = job.finished().expect(0).stderr.splitlines()
    assert lines == [f"line {number}" for number in range(len(lines))]


@pytest.mark.parametrize(
    "setup", ["os.dup2(os.open('log', os.O_WRONLY), 2)", "signal.signal(61, signal.SIG_DFL)"]
)
def test_a_rank_that_a_dump_would_harm_is_not_signalled(pyrun, tools, tmp_path, setup):
    (tmp_path / "log").touch()
    job = pyrun.start("-np", 1, python(f"{setup}; report(); wait_for('go')"), env={"PATH": tools})
    job.until_ranks_report(1)
    [group] = stacks_of(pyrun, job)["groups"]
    assert group["tool"] is None and "py-spy may not attach" in group["note"]
    (tmp_path / "go").touch()
    job.finished().expect(0)
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize("tool", ["eu-stack", pytest.param("gdb", marks=pytest.mark.slow)])
def test_native_stacks_end_at_the_mpi_call(pyrun, mpi, tools, tool):
    need_ptrace()
    (tools / tool).symlink_to(need_program(tool))
    job = pyrun.start("-np", 3, mpi.compile(DEADLOCK), env={"PATH": tools})
    job.until_output("ready", 3)
    groups = groups_by_ranks(until_stacks(pyrun, job, [0, 2], [1]))
    for ranks, call in ((0, 2), "MPI_Barrier"), ((1,), "MPI_Recv"):
        assert [frame["function"] for frame in groups[ranks]["frames"]] == ["main", call]
        assert groups[ranks]["tool"] == tool


@pytest.mark.slow
def test_the_last_tool_may_take_the_time_that_is_left(pyrun, tools):
    script(tools / "gdb", "/bin/sleep 5.2; echo '#0  main () at slow.c:3'")
    job = pyrun.start("-np", 1, "/bin/sleep", 600, env={"PATH": tools})

    def frames():
        return until_stacks(pyrun, job)["groups"][0]["frames"]

    assert [frame["file"] for frame in until(frames, "gdb's frames")] == ["slow.c"]


def test_with_no_tool_the_states_are_shown_and_what_to_install(pyrun, tools):
    program = shell(
        '[ $PYRUN_RANK = 3 ] && exit; echo "rank $PYRUN_RANK pid $$"; exec /bin/sleep 600'
    )
    job = pyrun.start(TWO_NODES, "/bin/sh", program[1:], env={"PATH": tools})
    os.kill(job.until_ranks_report(3)[1], signal.SIGSTOP)
    groups = groups_by_ranks(until_stacks(pyrun, job, [0, 2], [1], [3]))
    assert groups[1,]["states"] == ["stopped"] and "install eu-stack" in groups[0, 2]["note"]
    assert groups[3,]["states"] == ["exited with status 0"]


def test_a_suspended_job_stays_so_when_it_is_looked_at(pyrun):
    need((BIN / "py-spy").exists(), "py-spy is not installed")
    need_ptrace()
    job = pyrun.start("-np", 1, python("report(); wait()"))
    [pid] = job.until_ranks_report(1)
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state_of(pid) == "T", "the rank to stop")
    [group] = stacks_of(pyrun, job)["groups"]
    assert (group["states"], group["tool"]) == (["stopped"], "py-spy")
    until(lambda: state_of(pid) == "T", "the rank to be stopped still")


@pytest.mark.slow
def test_the_rank_that_has_not_called_mpi_init_is_named(pyrun, mpi):
    program = shell('[ $PYRUN_RANK = 2 ] && exec sleep 600; exec "$1"', mpi.compile(DEADLOCK))
    job = pyrun.start(TWO_NODES, program)
    [wait] = until_stacks(pyrun, job, absent=[2])["waits"]
    assert wait == {"place": "MPI_Init", "absent": [2], "hosts": ["b"], "exact": True}


@pytest.mark.slow
def test_a_rank_that_exits_before_mpi_init_fails_the_job(pyrun, mpi):
    program = shell('[ $PYRUN_RANK = 2 ] || exec "$1"', mpi.compile(DEADLOCK))
    pyrun(TWO_NODES, program).expect(1, "rank 2 on b", "other ranks wait for it")


@ways("plain", "universe", "standby", "nodes")
def test_a_time_limit_shows_the_stacks_and_then_the_cause(pyrun, tmp_path):
    result = pyrun("-np", 2, "--timeout", 0.5, "--report", "r.json", "sleep", 600).expect(124)
    assert result.stderr.index("Where the ranks were") < result.stderr.index("time limit of 0.5 s")
    [stacks] = json.loads((tmp_path / "r.json").read_text())["stacks"]
    assert sorted(rank for group in stacks["groups"] for rank in group["ranks"]) == [0, 1]


def test_silence_ends_a_job_and_may_restart_it(pyrun):
    program = shell("[ $PYRUN_RESTART_COUNT = 1 ] || exec sleep 600")
    result = pyrun("-np", 1, "--stall-timeout", 2, "--max-restarts", 1, program)
    result.expect(0, "Where the ranks were", "printed nothing for 2 s", "Restart 1 of 1")


def test_output_keeps_a_job_alive_past_its_stall_timeout(pyrun):
    program = shell(
        "[ $PYRUN_RANK = 1 ] && exec sleep 3; for n in $(seq 30); do echo; sleep .1; done"
    )
    assert pyrun.ok("-np", 2, "--stall-timeout", 2, program).stderr == ""


def test_a_suspended_job_is_not_stalled(pyrun, tmp_path):
    job = pyrun.start("-np", 1, "--stall-timeout", 2, python("report(); wait_for('go')"))
    [pid] = job.until_ranks_report(1)
    job.send_signal(signal.SIGTSTP)
    until(lambda: state_of(pid) == state_of(job.pid) == "T", "both to stop")
    pyrun("-np", 1, "--stall-timeout", 2.5, "sleep", 600).expect(124)  # One that began later.
    (tmp_path / "go").touch()
    job.send_signal(signal.SIGCONT)
    job.finished().expect(0)


def test_a_ranks_text_cannot_steer_the_terminal(pyrun, tmp_path):
    name = "evil\x1b[2J.py"
    (tmp_path / name).write_text(
        "import time\nprint('up', flush=True); time.sleep(600)  # \x1b[1m\n"
    )
    job = pyrun.start("-np", 1, name)
    job.until_output("up")
    shown = pyrun.pyorted("stack", "-u", job.pid).expect(0).stdout
    assert "\x1b" not in shown and r"evil\x1b[2J.py:2" in shown and r"# \x1b[1m" in shown


def test_a_job_that_does_not_exist_is_refused(pyrun):
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    job.until_ranks_report(1)
    for number in 7, 0, 1 << 70:
        pyrun.pyorted("stack", "-u", job.pid, number).expect(125, f"no job {number}", "pyorted ps")


@pytest.mark.slow
def test_512_ranks_make_a_short_report(pyrun):
    job = pyrun.start("--launcher", "local", "-H", "n[1-4]", "-ppn", 128, REPORT_AND_WAIT)
    job.until_ranks_report(512)
    shown = pyrun.pyorted("stack", "-u", job.pid).expect(0).stdout
    assert shown.startswith("Job 1, 512 ranks") and len(shown.splitlines()) < 40


def test_ranks_that_are_all_in_different_places_make_a_short_report(pyrun, tmp_path):
    lines = ["import os, time", "rank = int(os.environ['PYRUN_RANK'])"]
    lines += [f"if rank == {n}: print('up', flush=True); time.sleep(600)" for n in range(13)]
    (tmp_path / "job.py").write_text("\n".join(lines))
    job = pyrun.start("-np", 13, "job.py")
    job.until_output("up", 13)
    shown = pyrun.pyorted("stack", "-u", job.pid).expect(0).stdout
    assert "job.py:4 in <module>" in shown and "And 2 ranks in 2 other places: see --json." in shown
