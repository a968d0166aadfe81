"""The API in programs with socket timeouts, signal handlers or forks, or short of resources."""

import os
import signal
import sys

from support import processes
from support.programs import python, shell

# Shorter than any wait for another process.
IMPATIENT = "import socket; socket.setdefaulttimeout(1e-6)"


def test_a_default_socket_timeout_does_not_end_a_launch(pyrun):
    program = python(f"""
        {IMPATIENT}
        import asyncio, pyrun
        say(pyrun.run(["true"], np=1).returncode)
        say(asyncio.run(pyrun.aio.run(["true"], np=1)).returncode)
        with pyrun.Universe() as own, pyrun.connect(own.name) as other:
            say(other.run(["true"], np=1).returncode)
    """)
    ranks = {"PYRUN_RANK": 0, "PYRUN_SIZE": 1}
    assert pyrun.run(program, env=ranks).expect(0).lines == ["0"] * 3


def test_a_default_socket_timeout_does_not_end_a_ranks_wait(pyrun):
    program = python(f"""
        {IMPATIENT}
        import asyncio, pyrun
        async def gather():
            return await (await pyrun.aio.init()).allgather(rank)
        say(pyrun.init().allgather(rank), asyncio.run(gather()))
    """)
    assert pyrun.ok("-np", 2, program).lines == ["[0, 1] [0, 1]"] * 2
    alone = pyrun.run(program, env={"PYRUN_RANK": 0, "PYRUN_SIZE": 1})
    assert alone.expect(0).lines == ["[0] [0]"]


def test_a_signal_handler_can_send_while_its_rank_waits_in_a_barrier(pyrun):
    program = python("""
        import pyrun
        me = pyrun.init()
        def handler(*_):
            try:
                me.recv()
            except pyrun.UsageError as error:
                me.send(1, str(error))
        if rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            report()
        else:
            say(me.recv().value)
        me.barrier()
    """)
    job = pyrun.start("-np", 2, program)
    (pid,) = job.until_ranks_report(1)
    job.until(lambda: processes.state(pid) == "S", "rank 0 to wait")
    os.kill(pid, signal.SIGUSR1)
    assert "A signal handler cannot make this call" in job.finished().expect(0).stdout


def test_a_forked_child_is_told_that_a_job_is_its_parents(pyrun):
    waiting = shell("until [ -e go ]; do sleep 0.05; done")
    program = f"""if True:
        import concurrent.futures, os, pyrun
        with pyrun.Universe() as universe:
            ended = universe.submit(["true"], np=1)
            ended.result()
            job = universe.submit({waiting!r}, np=1)
            if not (child := os.fork()):
                concurrent.futures.wait([job])
                print(ended.result().returncode, repr(job.exception()), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            open("go", "w").close()
            print(job.result().returncode)
    """
    child, parent = pyrun.run(sys.executable, "-c", program).expect(0).stdout.splitlines()
    assert child.startswith("0 UsageError('This job belongs to the process")
    assert parent == "0"


def test_launching_from_a_deleted_directory_needs_only_another_one(pyrun, tmp_path):
    (tmp_path / "gone").mkdir()
    program = """if True:
        import os, pyrun
        os.rmdir(os.getcwd())
        print(pyrun.call(os.getcwd, np=1, cwd="/", ship="/etc/passwd"))
        try:
            pyrun.run(["true"], np=1)
        except pyrun.UsageError as error:
            print(error.message)
    """
    result = pyrun.run(sys.executable, "-c", program, cwd=tmp_path / "gone").expect(0)
    assert result.lines == ["The current directory no longer exists.", "['/']"]


def test_a_launch_that_gets_no_thread_says_so_and_leaves_nothing(pyrun):
    program = """if True:
        import os, pyrun, threading
        threading.stack_size(1 << 60)
        try:
            pyrun.run(["true"], np=1)
        except pyrun.LimitError as error:
            print(error, open(f"/proc/self/task/{os.getpid()}/children").read() or "No child.")
    """
    said = pyrun.run(sys.executable, "-c", program).expect(0).stdout
    assert "ulimit -u" in said
    assert "No child." in said
