"""A Python rank's uncaught exception or sys.exit ends the job, and the hook leaves no trace."""

import json
import sys
from textwrap import dedent

import pytest

from support.programs import python, shell
from support.ways import every_way_of_python

PATIENT = "--grace", 600  # A rank that had to be killed would hang the test.

MPI_PROGRAM = """
    import sys
    from mpi4py import MPI
    def step():
        if MPI.COMM_WORLD.rank == 1:
            {}
    step()
    MPI.COMM_WORLD.barrier()
"""

# Rank 1 does not exit by itself: the interpreter waits for its thread.
LINGERING = """
    import os, sys, threading, time
    if os.environ["PYRUN_RANK"] == "1":
        threading.Thread(target=time.sleep, args=[600]).start()
        {}
    time.sleep(600)
"""

SURROUNDINGS = """
    import json, os, sys
    main = {name: value for name, value in globals().items() if isinstance(value, str | None)}
    print(json.dumps([
        sys.argv, sys.orig_argv, sys.path, main, os.environ.get("PYTHONPATH"),
        sys.excepthook is sys.__excepthook__,
        getattr(sys.modules.get("sitecustomize"), "__file__", None),
    ]))
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="program.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(dedent(text))

    return write


def test_an_exception_ends_a_job_whose_peers_wait_in_mpi(pyrun, mpi, write):
    write(MPI_PROGRAM.format("1 / 0"))
    result = pyrun(PATIENT, "-np", 2, mpi.python, "program.py")
    result.expect(1, "rank 1", "uncaught exception", "| ZeroDivisionError", "stopped rank 0")
    assert "abort" not in result.stderr.lower()


@pytest.mark.slow
@pytest.mark.parametrize("words", ["program.py", "-m program 2>&1"])
def test_an_exception_behind_a_script_ends_a_job_whose_peers_wait_in_mpi(pyrun, mpi, write, words):
    write(MPI_PROGRAM.format(r"1 / 0, '\d'"))
    result = pyrun(PATIENT, "-np", 2, shell(f"{mpi.python} -W ignore {words}; exit"))
    result.expect(1, "rank 1", "uncaught exception", "| ZeroDivisionError", "stopped rank 0")
    assert "SyntaxWarning" not in result.stderr


@pytest.mark.slow
def test_a_traceback_that_a_rank_prints_itself_does_not_end_the_job(pyrun, mpich, write):
    write("1 / 0", "tool.py")
    write("""
        import subprocess, sys, time, traceback
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            time.sleep(7)
        elif MPI.COMM_WORLD.rank == 1:
            subprocess.run([sys.executable, "-m", "tool"])
        else:
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
    """)
    pyrun.ok("--oversubscribe", "-np", 3, shell(f"{mpich.python} program.py; exit"))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [[], shell('"$@"; exit')], ids=["hooked", "behind a script"])
def test_nor_does_that_of_a_copy_which_a_rank_has_started(pyrun, mpich, write, wrapper):
    write("""
        import subprocess, sys, time
        assert not sys.argv[1:]
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            time.sleep(7)
        else:
            subprocess.run([sys.executable, __file__, "copy"])
    """)
    pyrun("-np", 2, wrapper, mpich.python, "program.py").expect(0, "AssertionError")


@pytest.mark.slow
def test_a_rank_that_has_run_other_programs_is_still_found_stuck(pyrun, mpich, write):
    write(MPI_PROGRAM.format("import os; os.system('true'); 1 / 0"))
    result = pyrun(PATIENT, "-np", 2, shell(f"{mpich.python} program.py; exit"))
    result.expect(1, "rank 1", "| ZeroDivisionError")


@pytest.mark.slow
def test_an_exception_on_all_ranks_is_left_to_their_script(pyrun, mpich, write):
    write("from mpi4py import MPI; 1 / 0")
    pyrun.ok("-np", 2, shell(f"{mpich.python} program.py || sleep 6"))


def test_sys_exit_ends_a_job_whose_peers_wait_in_mpi(pyrun, mpich, write):
    write(MPI_PROGRAM.format("sys.exit(3)"))
    result = pyrun(PATIENT, "--remote-python", mpich.python, "-np", 2, "program.py")
    result.expect(3, "rank 1", "exited with status 3")


@every_way_of_python
def test_the_report_has_the_whole_traceback_and_none_of_our_frames(pyrun, write):
    write("""
        def dive(depth):
            return dive(depth - 1) if depth else {}["missing"]
        try:
            dive(2)
        except KeyError as error:
            raise ValueError("no mesh") from error
    """)
    alone = pyrun.run(sys.executable, "program.py").stderr
    result = pyrun("-np", 1, "program.py").expect(1)
    assert result.stderr.startswith(alone)
    assert "".join(f"  | {line}\n" for line in alone.splitlines()) in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["program.py"],
        ["-m", "program"],
        ["python", "program.py"],
        ["python", "-u", "-m", "program"],
        ["env", "A=1", "python", "program.py"],
        ["./tool"],
    ],
    ids=" ".join,
)
def test_an_exception_is_caught_however_python_is_started(pyrun, write, command):
    text = dedent(LINGERING.format("raise OSError('no disk')"))
    write(text)
    write(f"#!/usr/bin/env python\n{text}", "tool")
    (pyrun.cwd / "tool").chmod(0o755)
    pyrun("--grace", 0, "-np", 2, command).expect(1, "rank 1", "| OSError: no disk")


@pytest.mark.parametrize(
    ("command", "argument", "status", "fact"),
    [(["program.py"], "7", 7, "status 7"), (["-m", "program"], "'no input'", 1, "| no input")],
)
def test_sys_exit_is_caught_in_a_script_or_module(pyrun, write, command, argument, status, fact):
    write(LINGERING.format(f"sys.exit({argument})"))
    result = pyrun("--grace", 0, "-np", 2, command).expect(status, "rank 1", fact)
    assert result.stderr.count(fact) == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", [None, "", "site"])
@pytest.mark.parametrize("command", ["program.py", "-m program", "python program.py"])
def test_a_rank_finds_what_it_would_find_without_pyrun(pyrun, write, command, path):
    write(SURROUNDINGS)
    write("", "site/sitecustomize.py")
    words, env = [*command.split(), "an argument"], {"PYTHONPATH": path}
    alone = pyrun.run([] if "python" in words else sys.executable, words, env=env).expect(0)
    assert json.loads(pyrun.ok("-np", 1, words, env=env).stdout) == json.loads(alone.stdout)


def test_a_python_too_old_for_the_hook_runs_the_script_as_it_is(pyrun, write):
    write("import sys; sys.hexversion = 0x03060000", "site/sitecustomize.py")
    write(f"#!{sys.executable} -O\nimport sys; print(sys.orig_argv[1:])")
    (pyrun.cwd / "program.py").chmod(0o755)
    result = pyrun.ok("-np", 1, "./program.py", "", "a b", env={"PYTHONPATH": "site"})
    assert result.stdout == "['-O', './program.py', '', 'a b']\n"


def test_other_programs_see_no_change(pyrun):
    assert pyrun.ok("-np", 1, shell('echo "${PYTHONPATH-unset}"')).stdout == "unset\n"


def test_the_users_excepthook_and_exit_handlers_run(pyrun):
    program = python("""
        import atexit
        sys.excepthook = lambda kind, error, frames: say("hook saw", error)
        atexit.register(lambda: (time.sleep(0.2), say("cleaned up")))
        raise ValueError("it")
    """)
    result = pyrun(PATIENT, "-np", 1, program).expect(1, "| ValueError: it")
    assert result.stdout == "hook saw it\ncleaned up\n"


def test_the_others_are_not_stopped_while_a_failed_rank_shuts_down(pyrun):
    """All raise, and rank 0 saves first. With PyTorch, an exit takes about a second."""
    program = python("""
        import atexit
        def shut_down():
            open("failed", "w").close()
            wait_for("saved")
        if rank:
            atexit.register(shut_down)
        else:
            wait_for("failed")
            time.sleep(0.2)
            open("saved", "w").close()
        1 / 0
    """)
    pyrun(PATIENT, "-np", 2, program).expect(1, "rank 1", "ZeroDivisionError")


def test_a_failed_ranks_own_handler_of_sigterm_does_not_cut_its_exit_handlers_short(pyrun):
    program = python("""
        import atexit
        def save():
            open("failed", "w").close()
            wait_for("stopped")
            time.sleep(0.2)
            say("saved")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(open("stopped", "w").close()))
        if rank == 0:
            wait_for("ready")
            atexit.register(save)
            1 / 0
        open("ready", "w").close() if rank == 1 else (wait_for("failed"), os._exit(1))
        wait()
    """)
    assert pyrun(PATIENT, "--oversubscribe", "-np", 3, program).expect(1).stdout == "saved\n"


@pytest.mark.slow
def test_the_report_says_if_a_failed_ranks_exit_handlers_were_cut_short(pyrun):
    program = python("import atexit; atexit.register(wait); 1 / 0")
    pyrun("--grace", 0.2, "-np", 1, program).expect(1, "had to kill rank 0", "exit handlers")


def test_what_does_not_end_the_rank_does_not_end_the_job(pyrun, write):
    write("""
        import code, os, sys, threading
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            raise ValueError("in a child")
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
        code.InteractiveInterpreter().runsource("undefined")
        try:
            sys.exit(3)
        except SystemExit:
            sys.exit(0)
    """)
    result = pyrun("-np", 1, "program.py").expect(0, "in a child", "ZeroDivision", "NameError")
    assert "pyrun:" not in result.stderr


def test_the_first_to_raise_is_the_cause_though_another_exits_sooner(pyrun):
    program = python("""
        def slow_hook(*_):
            open("raised", "w").close()
            wait_for("exited")
            time.sleep(0.2)
        if rank == 0:
            sys.excepthook = slow_hook
            raise ValueError("the cause")
        wait_for("raised")
        open("exited", "w").close()
        os._exit(5)
    """)
    result = pyrun(PATIENT, "-np", 2, program)
    result.expect(1, "pyrun: rank 0", "the cause", "later, rank 1", "status 5")


def test_an_exception_that_our_own_signal_causes_is_no_failure(pyrun):
    program = python("""
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        if rank == 1:
            wait_for("ready")
            os._exit(4)
        open("ready", "w").close()
        wait()
    """)
    result = pyrun(PATIENT, "-np", 2, program).expect(4, "stopped rank 0")
    assert "uncaught" not in result.stderr


def test_keep_going_outlasts_an_exception(pyrun):
    program = python("""
        import atexit
        if rank == 1:
            atexit.register(lambda: open("raised", "w").close())
            raise ValueError
        wait_for("raised")
        time.sleep(0.2)
        say("finished")
    """)
    assert pyrun("--keep-going", "-np", 2, program).expect(1, "rank 1").stdout == "finished\n"
