"""What holds up one job on a node neither holds up others, nor keeps that job from ending."""

import fcntl
import os
import signal
from contextlib import contextmanager

import pytest

from support import processes
from support.needs import need
from support.programs import REPORT_AND_WAIT, python, script, shell
from support.universes import resident
from support.waiting import until
from support.ways import ways


@contextmanager
def hanging(path):
    """A write lease makes each open() of the file wait, as a dead file server would.

    Gives a function that tells whether somebody is waiting.
    """
    before = signal.signal(signal.SIGIO, lambda *_: None)
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
    finally:
        signal.signal(signal.SIGIO, before)


@pytest.mark.slow
def test_a_program_that_cannot_be_opened_holds_up_only_its_own_job(pyrun, tmp_path):
    program = script(tmp_path / "program", "true")
    with resident(pyrun) as universe, hanging(program) as is_awaited:
        job = universe.pyrun.start("-np", 1, program)
        until(is_awaited, "the daemon to open the program")
        assert universe.pyrun.ok("-np", 1, "echo", "other").stdout == "other\n"
        job.send_signal(signal.SIGTERM)
        job.finished().expect(143)
        universe.pyrun("-np", 1, "--timeout", 0.2, program).expect(124)
        assert is_awaited()  # The kernel would break the lease in the end.


def test_a_shepherd_that_hangs_in_a_spawn_is_killed(pyrun, tmp_path):
    interpreter = script(tmp_path / "interpreter", "true")
    program = tmp_path / "program"
    program.write_text(f"#!{interpreter}\n")
    program.chmod(0o755)
    with hanging(interpreter):
        result = pyrun("-np", 1, "--timeout", 1, "--grace", 0.1, program)
    result.expect(124, "file server")
    pyrun.until_no_survivors()


@ways("plain", "nodes")
def test_a_stopped_shepherd_does_not_keep_a_job_from_ending(pyrun):
    job = pyrun.start("-np", 1, REPORT_AND_WAIT)
    [pid] = job.until_ranks_report(1)
    os.kill(shepherd := processes.parent(pid), signal.SIGSTOP)
    job.until(lambda: processes.state(shepherd) == "T")
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143)
    assert not processes.alive(pid)


def test_the_time_limit_ends_a_job_whose_shepherd_is_stopped(pyrun):
    pyrun("-np", 1, "--timeout", 1, shell("kill -STOP $PPID; exec sleep 600")).expect(124)


@ways("plain", "nodes")
def test_a_rank_that_reads_late_holds_up_nobody_and_loses_nothing(pyrun):
    program = python("""
        if rank: wait_for("read")
        say(rank, sys.stdin.read() == "".join(map(str, range(200_000))))
        open("read", "w").close()
    """)
    data = "".join(map(str, range(200_000)))
    assert pyrun.ok("--stdin", "all", "-np", 2, program, input=data).lines == ["0 True", "1 True"]


@pytest.mark.slow
def test_a_rank_that_leaves_too_much_unread_is_named(pyrun, tmp_path):
    program = python("""
        if rank: wait_for("told")
        say(len(sys.stdin.buffer.read()))
    """)
    job = pyrun.start("--stdin", "all", "-np", 2, program, input=bytes(20 << 20))
    job.until_output("rank 1 has left 16 MiB of its stdin unread", stream="stderr")
    (tmp_path / "told").touch()
    assert job.finished().expect(0).lines == [str(20 << 20)] * 2


@pytest.mark.parametrize("flags", [[], ["--preload", "colorsys"]])
@pytest.mark.slow
def test_nice_and_taskset_reach_the_ranks_of_their_job_alone(pyrun, flags):
    cpus, own = sorted(os.sched_getaffinity(0)), os.nice(0)
    need(len(cpus) > 1 and own < 17, "It needs two CPUs, and room to be nicer.")
    args = *flags, "-np", 1, python("say(os.nice(0), *sorted(os.sched_getaffinity(0)))")
    with resident(pyrun) as universe:
        confined = universe.pyrun.under("nice", "-n", 3, "taskset", "-c", cpus[-1])
        assert confined.ok(args).stdout.split() == [str(own + 3), str(cpus[-1])]
        assert universe.pyrun.ok(args).stdout.split() == list(map(str, [own, *cpus]))
