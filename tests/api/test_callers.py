"""What launching does to the process that calls it, and what that process's fate does to a job."""

import os
import signal
import site
import sys
from textwrap import dedent

import pytest

from support import processes
from support.programs import EXAMPLES, REPORT_AND_WAIT, ROOT


def caller(code):
    prelude = f"import os, pyrun, signal, subprocess, sys, time\nWAIT = {REPORT_AND_WAIT!r}\n"
    return [sys.executable, "-W", "error", "-c", prelude + dedent(code)]


def test_importing_pyrun_imports_nothing_else(pyrun):
    code = "import sys; before = set(sys.modules); import pyrun; print(*set(sys.modules) - before)"
    assert pyrun.run(sys.executable, "-c", code).expect(0).stdout == "pyrun\n"


def test_a_scripts_own_functions_and_its_neighbours_modules_can_be_called(pyrun, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/model.py").write_text("def double(x): return 2 * x\n")
    (tmp_path / "project/main.py").write_text(
        "import model, pyrun\n"
        "def work(x): return model.double(x) + pyrun.init().rank\n"
        "print(pyrun.call(work, 5, np=2))\n"
    )
    result = pyrun.run(sys.executable, "project/main.py").expect(0)
    assert (result.stdout, result.stderr) == ("[10, 11]\n", "")
    pyrun.until_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
@pytest.mark.parametrize("preload", [[], ["colorsys"]])
def test_a_function_can_hand_the_scripts_classes_to_workers(pyrun, tmp_path, method, preload):
    (tmp_path / "train.py").write_text(
        dedent(f"""
        import multiprocessing, pyrun
        class Sample:
            def __init__(self, x): self.x = x
        def main(sample): return Sample(2 * sample.x)
        def work():
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return pool.apply(main, [Sample(21)])
        [sample] = pyrun.call(work, np=1, preload={preload})
        print(type(sample) is Sample, sample.x)
        """)
    )
    assert pyrun.run(sys.executable, "train.py").expect(0).stdout == "True 42\n"


def test_a_call_can_book_gpus_for_its_node(pyrun):
    code = 'print(pyrun.call(os.getenv, "CUDA_VISIBLE_DEVICES", np=2, gpus_per_node=2))'
    result = pyrun.run(caller(code), env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert result.expect(0).stdout == "['4,5', '4,5']\n"


def test_a_traceback_shows_the_lines_of_a_notebooks_cell(pyrun):
    result = pyrun.run(
        caller("""
        import linecache
        cell = "def work():\\n    return {}['absent']\\n"
        linecache.cache["/nowhere/cell-1.py"] = len(cell), None, cell.splitlines(True), "cell"
        exec(compile(cell, "/nowhere/cell-1.py", "exec"))
        try:
            pyrun.call(work, np=1)
        except KeyError as error:
            print(error.__cause__)
        """)
    )
    assert "cell-1.py\", line 2, in work\n    return {}['absent']" in result.expect(0).stdout


def test_the_callers_handlers_children_and_descriptors_are_left_alone(pyrun):
    pyrun.run(
        caller("""
        def state():
            with open("/proc/self/status") as status:
                signals = [line for line in status if line.startswith(("SigBlk", "SigIgn"))]
            handlers = [signal.getsignal(number) for number in range(1, 32)]
            return signals, handlers, signal.set_wakeup_fd(-1), os.listdir("/proc/self/fd")

        signal.signal(signal.SIGTERM, lambda *_: None)
        child = subprocess.Popen(["sh", "-c", "exit 7"])
        before = state()
        pyrun.run(["true"], np=2, check=True)
        with pyrun.Universe() as universe:
            universe.run(["true"], np=2, check=True)
            assert state()[:3] == before[:3]
        assert state() == before
        assert child.wait() == 7
        try:
            sys.exit(f"A child was left: {os.wait()}")
        except ChildProcessError:
            pass
        """)
    ).expect(0)


def test_it_works_from_threads_of_a_caller_that_ignores_sigchld(pyrun):
    result = pyrun.run(
        caller("""
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with ThreadPoolExecutor() as threads:
            run = lambda status: pyrun.run(["sh", "-c", f"exit {status}"], np=1).returncode
            print(*threads.map(run, [0, 3, 4]))
        """)
    )
    assert result.expect(0).stdout == "0 3 4\n"


def test_a_universe_dies_with_its_maker_though_a_fork_of_that_lives_on(pyrun):
    command = pyrun.spawn(
        caller("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside a thread.
        universe = pyrun.Universe()
        if not os.fork():
            try:
                universe.submit(["true"])
            except pyrun.UsageError:
                universe.close()
                print("fork", os.getpid(), flush=True)
                time.sleep(600)
        universe.run(WAIT, np=2)
        """)
    )
    command.until_ranks_report(2)
    [fork] = map(int, command.until_output(r"fork (\d+)\n"))
    command.send_signal(signal.SIGKILL)
    command.until(lambda: pyrun.survivors() == [fork], "all but the fork to be gone")
    os.kill(fork, signal.SIGKILL)


def test_a_caller_that_forgets_to_close_exits_and_leaves_nothing(pyrun):
    code = "universe = pyrun.Universe(); universe.submit(WAIT, np=2); sys.stdin.read()"
    command = pyrun.spawn(caller(code), stdin=-1)
    command.until_ranks_report(2)
    command.close_stdin()
    assert command.finished().expect(0).stderr == ""
    pyrun.until_nothing_is_left()


def test_ctrl_c_reaches_the_ranks_and_is_raised_once_they_are_gone(pyrun):
    command = pyrun.spawn(
        caller("""
        script = 'trap "echo cleaned up; exit" INT; echo "rank 0 pid $$"; sleep 600'
        try:
            pyrun.run(["sh", "-c", script], np=1, grace=30)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            time.sleep(600)
        """)
    )
    [rank] = command.until_ranks_report(1)
    command.until(lambda: len(pyrun.survivors()) >= 5, "the rank's sleep to start")
    command.send_signal(signal.SIGINT)
    command.until_output("cleaned up\ninterrupted\n")
    assert not processes.alive(rank)


@pytest.mark.slow
def test_a_process_that_has_started_mpi_can_launch_mpi_jobs(pyrun, mpi, tmp_path):
    # That interpreter has no pyrun: lay it out as a wheel would.
    (package := tmp_path / "installed/pyrun").mkdir(parents=True)
    folders = (ROOT / name for name in ("launcher", "mappers", "orted", "protocol"))
    for path in *(ROOT / "api").glob("[!.]*"), *folders:
        (package / path.name).symlink_to(path)
    (tmp_path / "outer.py").write_text(
        dedent(f"""
        import sys
        from mpi4py import MPI
        sys.path += {[str(package.parent), *site.getsitepackages()]!r}
        import pyrun

        def inner():
            from mpi4py import MPI
            if MPI.COMM_WORLD.allreduce(1) == 2 and MPI.COMM_WORLD.rank == 1:
                raise ValueError("while rank 0 waits")
            return MPI.COMM_WORLD.allreduce(1)

        if MPI.COMM_WORLD.rank == 0:
            print(pyrun.call(inner, np=3))
            try:
                pyrun.call(inner, np=2)
            except ValueError as error:
                print(error)
        MPI.COMM_WORLD.barrier()
        """)
    )
    result = pyrun.ok("-np", 2, mpi.python, "outer.py")
    assert result.stdout == "[3, 3, 3]\nwhile rank 0 waits\n"


def test_the_example_sweeps_a_parameter(pyrun):
    result = pyrun.run(sys.executable, EXAMPLES / "sweep.py").expect(0)
    assert result.stdout.count("3.14") == 3
    assert "exited with 3" in result.stdout
