"""--max-restarts on one machine. tests/cluster/test_recovery.py loses hosts."""

import json
import os
import signal

import pytest

import pyrun as api
from support.programs import REPORT, REPORT_AND_WAIT, python, shell
from support.universes import pretend, resident
from support.ways import every_way

FAILS_TWICE = shell("""
    echo $PYRUN_RESTART_COUNT $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_MAX_RESTARTS $PMIX_NAMESPACE
    [ $PYRUN_RESTART_COUNT = 2 ] && exit 0
    [ $PYRUN_RANK = 0 ] && exit $((PYRUN_RESTART_COUNT + 5))
    exec sleep 600
""")


@every_way
def test_a_job_restarts_until_it_succeeds(pyrun):
    flags = "--max-restarts", 3, "--output-ranks", 0, "--report", "out.json"
    result = pyrun(flags, "-np", 2, FAILS_TWICE)
    result.expect(0, "status 5", "restart 1 of 3", "status 6", "restart 2 of 3")
    rows = [line.split() for line in result.lines]
    assert [row[:3] for row in rows] == [[count, count, "3"] for count in "012"]
    assert len({row[3] for row in rows}) == 3
    report = json.loads((pyrun.cwd / "out.json").read_text())
    assert (report["status"], report["restarts"], report["failures"]) == (0, 2, [])
    assert [each["ranks"][0]["returncode"] for each in report["earlier_attempts"]] == [5, 6]


def test_the_last_failure_stands_when_the_restarts_are_used_up(pyrun):
    result = pyrun("--max-restarts", 1, "-np", 2, FAILS_TWICE).expect(6)
    assert result.stderr.count("Restart") == 1


def test_each_attempt_has_a_port_of_its_own(pyrun):
    program = shell("[ $PYRUN_RANK = 0 ] || exit 0; echo $MASTER_PORT; exit 1")
    ports = pyrun("--max-restarts", 3, "-np", 2, program).expect(1).lines
    assert len(ports) == 4 and len(set(ports)) > 1  # The kernel may give one out twice.


@pytest.mark.slow
def test_mpi_is_wired_up_afresh(pyrun, mpi):
    code = """
        from mpi4py import MPI
        total = MPI.COMM_WORLD.allreduce(1)
        assert rank == 0 or os.environ["PYRUN_RESTART_COUNT"] == "1"
        MPI.COMM_WORLD.barrier()
        say(total)
    """
    assert pyrun.ok("--max-restarts", 1, "-np", 2, python(code, mpi.python)).lines == ["2", "2"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_users_signal_is_no_reason_to_restart(pyrun, number):
    job = pyrun.start("--max-restarts", 3, "-np", 2, REPORT_AND_WAIT)
    job.until_ranks_report(2)
    job.send_signal(number)
    assert "Restart" not in job.finished().expect(128 + number).stderr


def test_nor_is_the_status_with_which_ranks_answer_a_warning(pyrun):
    program = shell(f"trap 'exit 3' USR1; {REPORT}; sleep 600 & wait")
    job = pyrun.start("--max-restarts", 3, "-np", 2, program)
    job.until_ranks_report(2)
    job.send_signal(signal.SIGUSR1)
    assert "Restart" not in job.finished().expect(3).stderr


@pytest.mark.parametrize("failure", ["1 / 0", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_crash_after_a_warning_is_restarted(pyrun, failure):
    program = python(f"""
        if os.environ["PYRUN_RESTART_COUNT"] == "0":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            report()
            signal.sigwait([signal.SIGUSR1])
            {failure}
    """)
    job = pyrun.start("--max-restarts", 1, "-np", 1, program)
    job.until_ranks_report(1)
    job.send_signal(signal.SIGUSR1)
    job.finished().expect(0, "Restart 1 of 1")


def test_an_interrupt_while_a_failed_job_is_stopped_prevents_the_restart(pyrun):
    program = shell("""
        [ $PYRUN_RANK = 0 ] && { until [ -e ready ]; do sleep 0.02; done; exit 3; }
        trap 'echo stopping' TERM; touch ready
        until [ -e go ]; do sleep 0.02; done
    """)
    job = pyrun.start("--max-restarts", 3, "--grace", 600, "-np", 2, program)
    job.until_output("stopping")
    job.send_signal(signal.SIGINT)
    job.until(lambda: job.send_signal(signal.SIGINT) or not job.running)
    assert "Restart" not in job.finished().expect(3, "SIGINT").stderr


@pytest.mark.parametrize(
    ("words", "status"), [(["no-such-program"], 127), (["--timeout", 0.1, "sleep", 600], 124)]
)
def test_what_would_only_happen_again_is_not_restarted(pyrun, words, status):
    assert "Restart" not in pyrun("--max-restarts", 3, "-np", 1, words).expect(status).stderr


def test_a_resident_universe_restarts_a_preloaded_job_around_a_lost_node(pyrun):
    program = python(f"""
        if os.environ["PYRUN_RESTART_COUNT"] == "0": os.system({REPORT!r}); time.sleep(600)
        say("again on " + os.environ["PYRUN_NODE"])
    """)
    with resident(pyrun, *pretend("a:1,b:1,c:1")) as universe:
        flags = "--max-restarts", 1, "--preload", "json", "--report", "out.json"
        job, _ = universe.running(flags, program, ranks=2)
        os.kill(universe.nodes()["b"]["pid"], signal.SIGKILL)
        result = job.finished().expect(0, "lost b, with rank 1", "2 ranks on a,c")
        assert universe.pyrun.ok("-np", 2, shell("echo $PYRUN_NODE")).lines == ["a", "c"]
    assert [line for line in result.lines if "again" in line] == ["again on a", "again on c"]
    [earlier] = json.loads((pyrun.cwd / "out.json").read_text())["earlier_attempts"]
    assert [each["state"] for each in earlier["ranks"]] == ["stopped", "lost"]


def test_the_python_api_has_the_earlier_attempts():
    program = python("assert os.environ['PYRUN_RESTART_COUNT'] == '1', 'too soon'")
    result = api.run(program, np=1, max_restarts=1, capture_output=True)
    [earlier] = result.earlier_attempts
    assert (result.returncode, result.restarts, result.ranks[0].state) == (0, 1, "succeeded")
    assert (earlier.failures[0].kind, earlier.ranks[0].state) == ("exception", "failed")
    with pytest.raises(api.JobError, match=r"rank 0 .* uncaught exception.*too soon"):
        earlier.check_returncode()
