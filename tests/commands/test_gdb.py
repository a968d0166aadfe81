"""--gdb, and `pyorted attach` to a rank that runs."""

import os
import signal

import pytest

from support import processes
from support.programs import shell
from support.terminals import GDB, SIZE, attach, enter, is_cooked, native_program, screen
from support.ways import ways


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    return native_program(tmp_path_factory.mktemp("solver"))


@ways("plain", "universe")
def test_one_rank_has_gdbs_own_prompt_and_ctrl_c(pyrun, solver, tmp_path):
    job = pyrun.start("-np", 2, "--gdb", 1, solver, terminal=SIZE)
    job.until_output(GDB)
    enter(job, "break compu\t\r", r"Breakpoint \d at")
    enter(job, "r\r", r"return.*value")
    enter(job, "print rank + 100\r", "= 101")
    enter(job, "continue\r", "Continuing")
    enter(job, "\x03", "SIGINT, Interrupt")
    (tmp_path / "go").touch()
    job.write("continue\r")
    job.finished().expect(0)


@pytest.mark.slow
def test_several_ranks_answers_are_folded_and_a_crash_is_the_jobs_result(pyrun, solver):
    job = pyrun.start("-np", 3, "-gdb", solver, 1, terminal=SIZE)
    job.until_output(r"\[0-2\] " + GDB)
    enter(job, "run\r", "SIGSEGV")
    job.until_output(r"Still running: ranks 0,2\.")
    enter(job, "\x03", r"\[0,2\]\s+Interrupted")
    enter(job, "print rank / 2\r", r"\[0-1\] \$1 = 0\s+\[2\] \$1 = 1")
    enter(job, "ranks 7\r", "No gdb has rank 7")
    enter(job, "ranks 1\rbt\r", r"\[1\]\s+#0  compute .*solver.c:7\s+#1  main")
    job.write("continue\r")
    assert "was killed by SIGSEGV" in job.finished().expect(139).stdout
    assert "[1] (gdb) bt" in screen(job.so_far().stdout_bytes)


def test_ranks_can_be_left_running_and_commands_may_have_several_lines(pyrun, solver, tmp_path):
    job = pyrun.start("-np", 2, "--gdb", "all", solver, terminal=SIZE)
    job.until_output(GDB)
    enter(job, "define hello\rprint 6 * 7\rend\rhello\r", r"\[0-1\] \$1 = 42")
    enter(job, "ranks 1\rrun\r", "Still running")
    enter(job, "\rranks\r", r"\[0\] stopped on \S+\s+\[1\] running")
    enter(job, "ranks all\rstart\r", "Left out, since running: rank 1")
    job.until_output("Temporary breakpoint")
    enter(job, "ranks 0\rdetach\r", r"\[0\] Detached")
    (tmp_path / "go").touch()
    job.finished().expect(0)


@pytest.mark.parametrize("ranks", ["0", "0-1"])
def test_quitting_gdb_ends_the_job_before_the_program_has_begun(pyrun, solver, ranks):
    job = pyrun.start("-np", 2, "--gdb", ranks, solver, terminal=SIZE)
    job.until_output(GDB)
    job.write("quit\r")
    said = job.finished().expect(143).stdout
    assert "gdb has been quit" in said and "rank 0 pid" not in said


def test_a_job_that_runs_under_gdb_obeys_sigterm_at_once(pyrun, solver):
    job = pyrun.start("-np", 3, "--grace", 600, "--gdb", solver, terminal=SIZE)
    job.until_output(GDB)
    job.write("run\r")
    job.until_ranks_report(3)
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143)


def test_after_detach_the_job_has_the_terminal_again(pyrun):
    job = pyrun.start(
        "-np", 1, "--gdb", shell('echo up; read line; echo "got $line"'), terminal=SIZE
    )
    job.until_output(GDB)
    enter(job, "detach\r", r"up\r")
    job.until(lambda: is_cooked(job))
    job.write("it\n")
    assert "got it" in job.finished().expect(0).stdout


def test_no_gdb_is_left_when_the_daemon_is_killed(pyrun, solver):
    job = pyrun.start("-np", 1, "--gdb", solver, terminal=SIZE)
    job.until_output(GDB)
    enter(job, "run\r", "rank 0 pid")
    [head] = (pid for pid in pyrun.survivors() if processes.name(pid) == "pyrun-head")
    os.kill(head, signal.SIGKILL)
    job.finished().expect(125)
    pyrun.until_no_survivors()


def test_attach_gives_gdb_and_leaves_the_rank_unharmed(pyrun, solver, tmp_path):
    job = pyrun.start("-np", 2, solver)
    job.until_ranks_report(2)
    gdb = attach(pyrun, job.pid, 1)
    gdb.until_output(GDB)
    assert not is_cooked(gdb)
    enter(gdb, "print (int) rank + 100\r", "= 101")
    enter(gdb, "break exit\rcontinue\r", "Continuing")
    before = len(pyrun.survivors())
    gdb.send_signal(signal.SIGTERM)
    gdb.finished().expect(143)
    job.until(lambda: len(pyrun.survivors()) <= before - 3, "gdb to be gone")
    (tmp_path / "go").touch()
    job.finished().expect(0)  # A breakpoint that gdb had left would be a SIGTRAP.


def test_with_no_terminal_a_rank_of_gdb_waits_for_attach(pyrun, solver, tmp_path):
    (tmp_path / "go").touch()
    job = pyrun.start("-np", 2, "--gdb", 1, solver)
    job.until_output("Waiting for gdb: rank 1", stream="stderr")
    gdb = attach(pyrun, job.pid, 1)
    gdb.until_output(GDB)
    gdb.write("quit\r")
    assert "rank 1 pid" in job.finished().expect(0).stdout


def test_a_rank_that_cannot_be_traced_is_explained(pyrun, solver, tmp_path):
    job = pyrun.start("-np", 1, solver)
    [pid] = job.until_ranks_report(1)
    other = pyrun.spawn("gdb", "-q", "-p", pid, terminal=SIZE)
    other.until_output(GDB)
    said = " ".join(attach(pyrun, job.pid, 0).finished().expect(125).stdout.split())
    assert f"process {other.pid} traces it" in said


def test_a_host_without_gdb_is_named(pyrun, solver):
    job = pyrun.start("-np", 2, "--gdb", "-x", "PATH=/none", solver, terminal=SIZE)
    assert "There is no gdb on" in job.finished().expect(125).stdout


@pytest.mark.parametrize(
    ("flags", "fact"),
    [
        (["--gdb", "1-2"], "the last rank is 1"),
        (["--gdb=x"], "like 0-3,7"),
        (["--gdb", "0-99999"], "1,024"),
        (["--gdb", "--preload", "json"], "Leave out --preload"),
    ],
)
def test_wrong_requests_are_refused(pyrun, flags, fact):
    pyrun("-np", 2, flags, "true").expect(125, fact)
