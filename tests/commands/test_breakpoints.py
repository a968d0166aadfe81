"""pdb on any rank: at the job's own terminal, through `pyorted attach`, and after an exception."""

import os
import re
import signal
import sys

import pytest

from support.programs import python, shell
from support.terminals import PDB, SIZE, attach, enter, is_cooked
from support.ways import every_way_of_python

STOPS_ON_1 = python("""
    secret = 40 + rank
    if rank == 1:
        breakpoint()
        say("a step")
    say("rank", rank, "has", secret)
""")


@every_way_of_python
def test_a_breakpoint_gets_the_terminal_with_editing_and_history(pyrun):
    job = pyrun.start("-np", 2, STOPS_ON_1, terminal=SIZE)
    job.until_output(r"\[rank 1\] " + PDB)
    enter(job, "p secret\r", r"^41\r")
    enter(job, "\x1b[A" + "\x1b[D" * 6 + "2 * \r", r"^82\r")
    enter(job, "secret = 7\r", PDB)
    job.write("continue\r")
    assert "rank 1 has 7" in job.finished().expect(0).stdout


def test_ctrl_c_at_the_prompt_is_for_pdb_and_afterwards_for_the_job(pyrun):
    program = python("""
        if rank == 1:
            signal.signal(signal.SIGINT, lambda *_: (say("saved"), os._exit(0)))
            import pdb; pdb.set_trace()
            say("went on")
        wait()
    """)
    job = pyrun.start("-np", 2, program, terminal=SIZE)
    job.until_output(PDB)
    enter(job, "say('asleep'); time.sleep(600)\r", r"^asleep")
    enter(job, "\x03", "KeyboardInterrupt")
    enter(job, "c\r", "went on")
    job.until(lambda: is_cooked(job))
    job.write("\x03")
    assert "saved" in job.finished().expect(-signal.SIGINT).stdout


@pytest.mark.slow
def test_other_ranks_output_and_the_stall_timer_wait(pyrun, tmp_path):
    program = python("""
        if rank == 1:
            breakpoint()
        else:
            while not os.path.exists("speak"): say("."); time.sleep(0.1)
            say("from rank 0")
            open("spoken", "w").close()
    """)
    job = pyrun.start("-np", 2, "--stall-timeout", 3, program, terminal=SIZE)
    job.until_output(PDB)
    (tmp_path / "speak").touch()
    enter(job, "wait_for('spoken'); time.sleep(4); say('sl' + 'ept')\r", "slept")
    assert "from rank 0" not in job.stdout
    job.write("c\r")
    assert "from rank 0" in job.finished().expect(0).stdout


def test_ranks_take_turns_even_if_a_step_waits_for_the_other(pyrun):
    program = python("""
        import pdb; pdb.Pdb().set_trace(sys._getframe())
        open(f"at{rank}", "w").close(); wait_for(f"at{1 - rank}")
        say("past", rank)
    """)
    job = pyrun.start("-np", 2, program, terminal=SIZE)
    [first] = job.until_output(r"\[rank (\d)\] " + PDB)
    enter(job, "until 12\r", rf"\[rank {1 - int(first)}\] " + PDB)
    enter(job, "c\r", rf"Rank {first} on \S+ has stopped again")
    job.write("c\r")
    assert job.finished().expect(0).stdout.count("past") == 2


def test_a_forked_worker_and_a_thread_can_stop_and_rank_0_keeps_its_stdin(pyrun):
    program = python("""
        import threading
        def work(name): breakpoint(); return name
        if not os.fork():
            work("child"); os._exit(0)
        os.wait()
        thread = threading.Thread(target=work, args=["thread"])
        thread.start(); thread.join()
        say("ready"); say("read", input())
    """)
    job = pyrun.start("-np", 1, program, terminal=SIZE)
    job.until_output(PDB)
    enter(job, "p name\r", "'child'")
    enter(job, "c\r", "is at a breakpoint")
    enter(job, "junk\x03p name\r", "'thread'")
    enter(job, "c\r", "ready")
    job.until(lambda: is_cooked(job))
    job.write("a line\n")
    assert "read a line" in job.finished().expect(0).stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_terminal_is_restored_when_pyrun_is_killed(pyrun, number):
    script = f"{pyrun.line('-np', 2, STOPS_ON_1)} <&2 & echo pid $!; wait; exec sleep 600"
    job = pyrun.spawn(shell(script), terminal=SIZE)
    job.until_output(PDB)
    assert not is_cooked(job)
    os.kill(int(job.until_output(r"pid (\d+)")[0]), number)
    job.until(lambda: is_cooked(job) and pyrun.survivors() == [job.pid])
    assert "Traceback" not in job.stdout


def test_with_no_terminal_the_job_says_how_to_attach(pyrun):
    job = pyrun.start("-np", 2, STOPS_ON_1)
    [universe] = job.until_output(r"pyorted attach -u (\S+) 1 1$", stream="stderr")
    first = attach(pyrun, universe, 1)
    first.until_output(PDB)
    assert "has a terminal already" in attach(pyrun, universe, 1).finished().expect(125).stdout
    assert "no rank 2" in attach(pyrun, universe, 2).finished().expect(125).stdout
    pyrun.pyorted("attach", "-u", universe, 1, 1).expect(125, "needs a terminal")
    first.write("\x1c")
    first.finished().expect(128 + signal.SIGQUIT)
    second = attach(pyrun, universe, 1)
    second.until_output(PDB)
    second.write("secret = 9\rc\r")
    assert "runs on" in second.finished().expect(0).stdout
    assert job.finished().expect(0).lines == ["a step", "rank 0 has 40", "rank 1 has 9"]


def test_the_job_fails_if_nobody_attaches(pyrun):
    result = pyrun("-np", 2, "--attach-timeout", 0.5, "--max-restarts", 1, STOPS_ON_1)
    result.expect(124, "Nobody attached in 0.5 s", "at a breakpoint: rank 1", "--attach-timeout")
    assert "a step" not in result.stdout and "Restart" not in result.stderr


def test_commands_that_are_piped_in_still_reach_pdb(pyrun):
    program = python("import select; select.select([0], [], []); breakpoint(); breakpoint()\npass")
    assert "42" in pyrun.ok("-np", 1, program, input="c\np 6 * 7\nc\n").stdout


RAISES = python("""
    def divide(by): return 1 / by
    divide(1 - rank)
    wait()
""")


@every_way_of_python
def test_post_mortem_comes_before_the_end_of_the_job(pyrun):
    job = pyrun.start("-np", 2, "--post-mortem", RAISES, terminal=SIZE)
    job.until_output(r"ZeroDivisionError[\s\S]*\[rank 1\] " + PDB)
    enter(job, "p by, rank\r", r"\(0, 1\)")
    if sys.version_info >= (3, 13):
        enter(job, "exceptions\r", r"0 ZeroDivisionError\(")
    job.write("q\r")
    assert "raised an uncaught exception" in job.finished().expect(1).stdout.rpartition("Pdb")[2]


def test_only_the_first_of_many_exceptions_gets_pdb(pyrun):
    job = pyrun.start("-np", 3, "--post-mortem", python("1 / 0"), terminal=SIZE)
    job.until_output(PDB)
    job.write("\x04")
    assert job.finished().expect(1).stdout.count("(Pdb)") == 1


def test_an_exception_that_nobody_attends_is_still_the_cause(pyrun):
    result = pyrun("-np", 2, "--post-mortem", "--attach-timeout", 0.5, RAISES)
    result.expect(1, "pyorted attach", "rank 1", "raised an uncaught exception")
    assert "Input/output error" not in result.stderr


def test_a_users_own_module_called_pdb_is_left_alone(pyrun, tmp_path):
    (tmp_path / "pdb.py").write_text("class Pdb: atoms = 3")
    assert pyrun.ok("-np", 1, python("import pdb; say(pdb.Pdb.atoms)")).lines == ["3"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_is_not_forked_can_stop(pyrun, tmp_path, method):
    (tmp_path / "pool.py").write_text(
        "import multiprocessing, sys\n"
        "def work(item):\n"
        "    breakpoint()\n"
        "    print('worked on', item)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[41])\n"
        "    worker.start(); worker.join()\n"
    )
    job = pyrun.start("-np", 1, "pool.py", method, terminal=SIZE)
    job.until_output(r"\[rank 0\] " + PDB)
    job.write("item += 1\rc\r")
    assert "worked on 42" in job.finished().expect(0).stdout


def test_post_mortem_reaches_a_python_behind_a_script(pyrun, tmp_path):
    (tmp_path / "train.py").write_text("def divide(by):\n  return 1 / by\nbreakpoint()\ndivide(0)")
    script = shell(f"{sys.executable} -c 'import absent' 2>/dev/null || {sys.executable} train.py")
    pyrun("-np", 1, "--stdin", "none", script).expect(1, "add --post-mortem")
    job = pyrun.start("-np", 1, "--post-mortem", script, terminal=SIZE)
    job.until_output(r"is at a breakpoint[\s\S]*" + PDB)
    enter(job, "c\r", r"ZeroDivisionError[\s\S]*" + PDB)
    enter(job, "p by + 42\r", r"^42")
    job.write("q\r")
    job.finished().expect(1)


def test_the_stack_of_a_rank_at_a_breakpoint_ends_there_even_seen_from_the_root(pyrun, tmp_path):
    (tmp_path / "stops.py").write_text("breakpoint()\npass")
    job = pyrun.start("-np", 1, "stops.py")
    job.until_output("pyorted attach", stream="stderr")
    shown = pyrun.pyorted("stack", "-u", job.pid, cwd="/").expect(0).stdout
    assert f" {tmp_path}/stops.py:" in shown and shown.rstrip().endswith("(stopped in pdb)")
    assert "bdb.py" not in shown


def test_a_sweep_says_how_to_attach_and_waits_in_vain_only_once(pyrun):
    program = python("os.environ['PYRUN_CASE_N'] == '4' or breakpoint()\npass")
    flags = "-H", "localhost:1", "--sweep", "n=1..4", "--attach-timeout", 1
    result = pyrun(*flags, program).expect(1, "1 succeeded, 3 failed", "PYTHONBREAKPOINT=0")
    assert "The case n-1: Waiting at a breakpoint" in result.stderr
    assert "pyorted attach -u" in result.stderr
    assert re.search(r"2 cases: .*nobody had attached to an earlier case", result.stderr)


def test_a_python_caller_that_captures_the_output_is_told_how_to_attach(pyrun):
    code = "import pyrun, sys; pyrun.run(sys.argv[1:], np=1, capture_output=True)"
    caller = pyrun.spawn(sys.executable, "-c", code, sys.executable, "-c", "breakpoint(); pass")
    [universe] = caller.until_output(r"pyorted attach -u (\S+) 1 0$", stream="stderr")
    terminal = attach(pyrun, universe, 0)
    terminal.until_output(PDB)
    terminal.write("c\r")
    caller.finished().expect(0)


def test_a_python_caller_can_limit_the_wait_for_a_terminal(pyrun):
    code = "import pyrun; pyrun.call(lambda: breakpoint(), np=1, attach_timeout=0.5)"
    pyrun.spawn(sys.executable, "-c", code).finished().expect(1, "Nobody attached in 0.5 s")
