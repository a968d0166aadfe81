"""How a job ends: by a failing rank, a program that cannot start, a signal or the time limit."""

import os
import signal

import pytest

from support import processes
from support.programs import REPORT_AND_WAIT, python, shell
from support.ways import every_way, every_way_of_python, ways

STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

# Tells of each signal, and carries on.
STUBBORN = python("""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, _: say(rank, "got", signal.Signals(number).name))
    report()
    wait()
""")


@every_way_of_python
def test_the_first_failing_rank_ends_the_job_and_sets_the_status(pyrun):
    program = python("""
        signal.signal(signal.SIGTERM, lambda *_: os._exit(9))
        report()
        wait_for("go") if rank == 2 else wait()
        sys.exit(3)
    """)
    job = pyrun.start("-np", 4, program)
    job.until_ranks_report(4)
    (pyrun.cwd / "go").touch()
    job.finished().expect(3, "rank 2")
    pyrun.until_nothing_is_left()


@every_way
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_killed_rank_is_named_with_its_host_and_signal(pyrun, number):
    program = shell('ulimit -c 0; echo "$PYRUN_RANK is on $PYRUN_NODE"; exec "$@"', REPORT_AND_WAIT)
    job = pyrun.start("-np", 4, program)
    os.kill(job.until_ranks_report(4)[3], number)
    [host] = job.until_output(r"^3 is on (\S+)")
    job.finished().expect(128 + number, "rank 3", f"on {host}", number.name)


@pytest.mark.parametrize("status", [1, 124, 127, 255])
def test_any_exit_status_is_passed_on(pyrun, status):
    pyrun("-np", 1, shell(f"exit {status}")).expect(status, "rank 0")


def test_ranks_that_ignore_sigterm_are_killed_after_a_failure(pyrun):
    job = pyrun.start("--grace", 0.2, "-np", 3, STUBBORN)
    os.kill(job.until_ranks_report(3)[1], signal.SIGKILL)
    job.finished().expect(137, "rank 1")


def test_a_stopped_rank_still_gets_to_run_its_handler(pyrun):
    program = python("""
        signal.signal(signal.SIGTERM, lambda *_: (say("cleaned up"), os._exit(0)))
        report()
        wait()
    """)
    job = pyrun.start("--grace", 600, "-np", 2, program)
    stopped, killed = job.until_ranks_report(2)
    os.kill(stopped, signal.SIGSTOP)
    job.until(lambda: processes.state(stopped) == "T")
    os.kill(killed, signal.SIGKILL)
    assert "cleaned up" in job.finished().expect(137).stdout


@every_way
def test_keep_going_lets_the_others_finish(pyrun):
    program = shell("""
        [ $PYRUN_RANK = 1 ] && echo $$ >draft && mv draft pid && exit 3
        until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.05; done
        sleep 0.3; echo finished
    """)
    result = pyrun("--keep-going", "-np", 3, program).expect(3, "rank 1")
    assert result.lines == ["finished"] * 2


@every_way
@pytest.mark.parametrize(
    ("program", "status"), [("no-such-program", 127), ("no_such.py", 127), ("./plain-file", 126)]
)
def test_a_program_that_cannot_start_gives_one_message(pyrun, tmp_path, program, status):
    (tmp_path / "plain-file").write_text("#!/bin/sh\n")
    result = pyrun("-np", 8, program).expect(status, program)
    assert len(result.stderr.splitlines()) <= 5
    assert result.stdout == ""


def test_a_folder_is_not_a_program(pyrun, tmp_path):
    pyrun("-np", 2, tmp_path).expect(126)


def test_a_missing_interpreter_is_told_apart_from_a_missing_script(pyrun, tmp_path):
    (tmp_path / "script").write_text("#!/no/such/shell\n")
    (tmp_path / "script").chmod(0o755)
    pyrun("-np", 2, "./script").expect(126, "its interpreter was not found")


def test_one_missing_program_ends_the_other_apps(pyrun):
    pyrun("-np", 2, "sleep", 600, ":", "-np", 1, "no-such-program").expect(127, "no-such-program")


@ways("plain", "universe", "standby", "nodes", "preload")
@pytest.mark.parametrize("number", STOPPING)
def test_a_signal_reaches_the_ranks_as_sent_and_their_handlers_finish(pyrun, number):
    program = python("""
        def clean_up(number, _):
            time.sleep(0.2)
            say("saved after", signal.Signals(number).name)
            os._exit(0)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, clean_up)
        report()
        wait()
    """)
    job = pyrun.start("--grace", 600, "-np", 2, program)
    job.until_ranks_report(2)
    job.send_signal(number)
    result = job.finished()
    assert result.stdout.count(f"saved after {number.name}\n") == 2
    assert result.status == 128 + number


@every_way
def test_a_second_ctrl_c_kills_at_once(pyrun):
    job = pyrun.start("--grace", 600, "-np", 2, STUBBORN, terminal=(24, 80))
    job.until_ranks_report(2)
    job.write("\x03")
    job.until_output("got SIGINT", 2)
    job.write("\x03")
    result = job.finished()
    assert result.status == -signal.SIGINT  # Which the shell calls 130.
    assert result.stdout.count("got SIGINT") == 2


def test_a_second_sigterm_does_not_cut_the_grace_period_short(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, STUBBORN)
    pids = job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    job.until_output("got SIGTERM")
    job.send_signal(signal.SIGTERM)  # As Slurm does at the time limit.
    for turn in 1, 2:
        job.send_signal(signal.SIGUSR1)
        job.until_output("got SIGUSR1", turn)
    processes.kill(pids)
    job.finished().expect(143)


@every_way_of_python
def test_sigusr1_and_sigusr2_are_forwarded_and_the_job_goes_on(pyrun):
    job = pyrun.start("--grace", 0, "-np", 2, STUBBORN)
    job.until_ranks_report(2)
    for number in signal.SIGUSR1, signal.SIGUSR2:
        job.send_signal(number)
        assert sorted(job.until_output(rf"(\d) got {number.name}", 2)) == ["0", "1"]
    assert job.running


def test_a_signal_reaches_the_program_behind_a_wrapper_script(pyrun):
    job = pyrun.start("--grace", 600, "-np", 1, shell('"$@"; true', STUBBORN))
    pids = job.until_ranks_report(1)
    job.send_signal(signal.SIGTERM)
    job.until_output("got SIGTERM")
    processes.kill(pids)
    job.finished().expect(143)


def test_under_nohup_a_hangup_does_not_end_the_job(pyrun):
    job = pyrun.under("nohup").start("--grace", 0, "-np", 1, STUBBORN)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGHUP)
    for turn in 1, 2:
        job.send_signal(signal.SIGUSR1)
        job.until_output("got SIGUSR1", turn)
    assert "SIGHUP" not in job.stdout


@every_way
def test_the_time_limit_ends_the_job_with_124(pyrun):
    pyrun("--timeout", 0.3, "-np", 2, "sleep", 600).expect(124, "time")
    pyrun.until_nothing_is_left()


def test_a_job_within_its_time_limit_does_not_wait_for_it(pyrun):
    assert pyrun.ok("--timeout", 600, "-np", 2, "true").stderr == ""
