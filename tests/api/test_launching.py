"""pyrun.run, pyrun.call and universes, used from the test's own process."""

import asyncio
import concurrent.futures
import contextlib
import io
import os
import pickle
import signal
import sys
import threading
import time

import pytest

import pyrun
from support import processes
from support.programs import RANK_AND_NODE, shell
from support.waiting import DEADLINE, until

NODES = {"launcher": "local", "hosts": "a:2,b:2"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def universe():
    with pyrun.Universe(**NODES) as universe:
        yield universe


def waits_in(path):
    """A program that writes its pid to a file, then runs until it is ended."""
    return shell(f"echo $$ > {path}.new; mv {path}.new {path}; exec sleep 600")


def pid_in(path):
    until(path.exists, f"{path.name} to be written")
    return int(path.read_text())


def test_run_gives_the_output_and_every_rank():
    before = time.time()
    script = 'echo "out $PYRUN_RANK"; echo err >&2'
    result = pyrun.run(shell(script), np=2, capture_output=True)
    assert (result.returncode, result.failures, result.stderr) == (0, [], b"err\nerr\n")
    assert sorted(result.stdout.splitlines()) == [b"out 0", b"out 1"]
    for number, rank in enumerate(result.ranks):
        assert (rank.rank, rank.host, rank.returncode) == (number, os.uname().nodename, 0)
        assert rank.stdout == b"out %d\n" % number
        assert before <= result.started <= rank.started <= rank.ended <= result.ended
        assert rank.pid > 0 and rank.peak_memory > 0
    assert len(result.ranks) == 2


def test_run_starts_daemons_on_the_hosts_that_it_is_given():
    result = pyrun.run(RANK_AND_NODE, capture_output=True, text=True, **NODES)
    assert [rank.stdout for rank in result.ranks] == ["0 a\n", "1 a\n", "2 b\n", "3 b\n"]


def test_daemons_that_cannot_start_are_an_error():
    hosts = {"hosts": "a,b", "launcher": "ssh", "ssh_command": "false"}
    with pytest.raises(pyrun.PyrunError, match="a,b"):
        pyrun.run(["true"], **hosts)
    with pytest.raises(pyrun.PyrunError, match="a,b"):
        pyrun.Universe(**hosts)


def test_a_job_takes_the_callers_state_as_it_is_at_each_submission(universe, tmp_path, monkeypatch):
    def seen(**options):
        program = shell('echo "$(pwd -P) $(umask) $A $B"')
        return universe.run(program, np=1, capture_output=True, text=True, **options).stdout.split()

    (tmp_path / "sub").mkdir()
    before = os.umask(0o027)
    try:
        monkeypatch.setenv("A", "1")
        assert seen() == [str(tmp_path), "0027", "1"]
        monkeypatch.setenv("A", "2")
        assert seen(cwd="sub", env={"B": "3"}) == [f"{tmp_path}/sub", "0027", "2", "3"]
        assert seen(inherit_env=False) == [str(tmp_path), "0027"]
        monkeypatch.delenv("A")
        assert seen() == [str(tmp_path), "0027"]
    finally:
        os.umask(before)


def test_more_input_and_output_than_any_window_passes_exactly(universe):
    data = os.urandom(6 << 20)
    result = universe.run(["cat"], np=2, input=data, capture_output=True)
    assert [rank.stdout for rank in result.ranks] == [data, b""]


def test_output_goes_to_pythons_own_streams_as_a_notebook_needs(universe):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        result = universe.run(shell("echo é; echo err >&2"), np=1)
    assert (out.getvalue(), err.getvalue(), result.stdout) == ("é\n", "err\n", None)


def test_output_that_cannot_be_written_ends_the_job(universe):
    closed = io.StringIO()
    closed.close()
    with contextlib.redirect_stdout(closed), pytest.raises(ValueError, match="closed file"):
        universe.run(shell("echo a; exec sleep 600"), np=1)


def test_a_failure_is_a_result_that_names_its_cause(universe):
    script = '[ "$PYRUN_RANK" = 2 ] && { echo no input >&2; exit 3; }; exec sleep 600'
    result = universe.run(shell(script), np=4, capture_output=True)
    [cause] = result.failures
    assert (result.returncode, cause.kind, cause.ranks, cause.hosts) == (3, "exit", [2], ["b"])
    assert cause.tail == b"no input\n"
    assert [rank.state for rank in result.ranks] == ["stopped", "stopped", "failed", "stopped"]
    with pytest.raises(pyrun.JobError, match=r"rank 2 on b.*no input") as caught:
        result.check_returncode()
    assert pickle.loads(pickle.dumps(caught.value)).result.returncode == 3


def test_check_raises_for_a_missing_program_and_for_the_time_limit(universe):
    with pytest.raises(pyrun.JobError, match="not found") as caught:
        universe.run(["no-such-program"], np=1, check=True)
    assert caught.value.result.returncode == 127
    with pytest.raises(pyrun.JobError, match="time limit") as caught:
        universe.run(["sleep", "600"], np=1, timeout=0.1, check=True)
    assert caught.value.result.returncode == 124


def test_a_job_that_can_never_fit_is_refused(universe):
    with pytest.raises(pyrun.MappingError):
        universe.submit(["true"], np=5).result(DEADLINE)


@pytest.mark.parametrize(
    "options",
    [
        *({"np": 0}, {"np": "2"}, {"np": 2.0}, {"np": 1 << 70}, {"hosts": []}, {"hosts": [1]}),
        *({"timeout": "soon"}, {"timeout": -1}, {"grace": float("nan")}, {"max_restarts": -1}),
        *({"env": {"A": 1}}, {"env": {"A=": "1"}}, {"env": ["A"]}, {"name": 1}, {"cwd": 1}),
        *({"map_by": 1}, {"no_env": [1]}, {"master_port": -1}, {"input": 1}, {"fanout": 2}),
        *({"preload": 1}, {"ship": "absent"}, {"cpu_list": [0.5]}, {"name": "\ud800"}),
    ],
    ids=ascii,
)
def test_a_wrong_keyword_is_refused_and_costs_no_other_job(universe, options):
    with pytest.raises(pyrun.UsageError):
        universe.submit(["true"], **options)
    assert universe.run(["true"], np=1).returncode == 0


def test_mistakes_in_a_call_say_what_to_write():
    with pytest.raises(TypeError, match="Did you mean timeout"):
        pyrun.run(["true"], timout=1)
    with pytest.raises(pyrun.UsageError, match="list of words"):
        pyrun.run("echo hi")
    with pytest.raises(pyrun.UsageError, match="not a function"):
        pyrun.call(["true"])
    with pytest.raises(pyrun.UsageError, match=r"cannot be sent.*lock"):
        pyrun.call(print, threading.Lock())
    with pytest.raises(pyrun.NotFoundError):
        pyrun.connect("no-such-universe")


class TestCall:
    def test_each_ranks_value_comes_back_in_rank_order(self, capfd):
        class Point:
            def __init__(self, x):
                self.x = x

        def work(offset):
            me = pyrun.init()
            if me.rank == 0:
                print("printed")
            return Point(sum(me.allgather(me.rank)) + offset + me.rank)

        points = pyrun.call(work, 10, np=3)
        assert [(type(point), point.x) for point in points] == [(Point, x) for x in (13, 14, 15)]
        assert capfd.readouterr() == ("printed\n", "")

    def test_large_arguments_and_values_cross_nodes(self, universe):
        data = os.urandom(6 << 20)
        assert universe.call(lambda d: d[::-1], data, np=2, per_node=1) == [data[::-1]] * 2

    @pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
    def test_the_workers_of_a_function_that_raises_are_not_waited_for(self, universe, method):
        def work():
            import multiprocessing

            context = multiprocessing.get_context(method)
            busy = context.Barrier(3)
            # Idle workers would end by themselves.
            names = {"busy": busy, "sleep": time.sleep}
            _pool = context.Pool(2, exec, ("busy.wait(); sleep(600)", names))
            busy.wait()
            raise KeyError("lost")

        with pytest.raises(KeyError, match="lost"):
            universe.executor(np=1, grace=2 * DEADLINE).submit(work).result(DEADLINE)

    def test_the_first_failing_ranks_exception_is_raised_with_its_traceback(self, universe):
        class Diverged(Exception):
            pass

        def work():
            if os.environ["PYRUN_RANK"] == "2":
                raise Diverged("at step", 7)
            time.sleep(600)

        with pytest.raises(Diverged) as caught:
            universe.call(work, np=3)
        remote = caught.value.__cause__
        assert caught.value.args == ("at step", 7)
        assert isinstance(remote, pyrun.RemoteTraceback)
        for fact in "rank 2 on b", __file__, 'raise Diverged("at step", 7)':
            assert fact in str(remote)

    def test_an_exception_that_cannot_travel_is_still_told(self, universe):
        class Awkward(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")

        def work():
            raise Awkward(1, 2)

        with pytest.raises(pyrun.JobError, match=r"rank 0 on a.*Awkward: 1 and 2"):
            universe.call(work, np=1)

    @pytest.mark.parametrize(
        ("function", "args", "error", "words"),
        [
            (signal.raise_signal, [signal.SIGKILL], pyrun.JobError, "rank 0 on a .*(KILL|Kill)"),
            (os._exit, [0], pyrun.JobError, "before the function returned"),
            (sys.exit, [3], pyrun.JobError, "SystemExit: 3"),
            (threading.Lock, [], TypeError, "cannot pickle"),
        ],
    )
    def test_a_rank_that_returns_nothing_is_an_error(self, universe, function, args, error, words):
        with pytest.raises(error, match=words):
            universe.call(function, *args, np=1)

    def test_a_value_that_cannot_be_rebuilt_names_its_rank(self, universe):
        class OneWay:
            def __reduce__(self):
                return __import__, ("only_on_that_host",)

        with pytest.raises(pyrun.JobError, match=r"value of rank 0 .*only_on_that_host"):
            universe.call(OneWay, np=1)

    def test_a_restart_makes_the_call_again(self, universe):
        def work():
            attempt = int(os.environ["PYRUN_RESTART_COUNT"])
            return 6 // attempt

        assert universe.call(work, np=1, max_restarts=1) == [6]


class TestFutures:
    def test_cancelling_ends_a_running_job_and_a_queued_one_never_starts(self, universe, tmp_path):
        running = universe.submit(waits_in("pid"), np=1, hosts="a", per_node=1)
        pid = pid_in(tmp_path / "pid")
        queued = universe.submit(["touch", "started"], np=4)
        until(running.running, "the job to count as running")
        assert isinstance(running, concurrent.futures.Future) and not queued.running()
        assert queued.cancel() and running.cancel()
        assert not concurrent.futures.wait([running, queued], DEADLINE).not_done
        assert not processes.alive(pid)
        with pytest.raises(concurrent.futures.CancelledError):
            running.result()
        done = universe.submit(["true"], np=4)
        assert done.result(DEADLINE).returncode == 0 and not done.cancel()
        assert not (tmp_path / "started").exists()

    def test_a_job_that_is_ended_in_the_queue_has_no_start(self):
        with pyrun.Universe(hosts="localhost:1") as ours:
            ours.submit(["sleep", "600"], np=1)
            theirs = pyrun.connect(ours.name)
            theirs.submit(["sleep", "600"], np=1)
            queued = theirs.submit(["true"], np=1)
            with pytest.raises(pyrun.MappingError):  # By its answer, the head has the other two.
                theirs.run(["true"], np=2)
            ours.close(cancel=True)
        result = queued.result(30)
        assert (result.started, result.ranks, result.failures[0].kind) == (None, [], "interrupt")

    def test_a_signal_reaches_the_ranks(self, universe, tmp_path):
        job = universe.submit(waits_in("pid"), np=1)
        pid_in(tmp_path / "pid")
        job.send_signal(signal.SIGUSR1)
        assert job.result(DEADLINE).ranks[0].returncode == -signal.SIGUSR1

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
    def test_a_signal_that_ends_is_not_lost_on_a_job_that_has_yet_to_start(self, universe, number):
        for _ in range(5):
            job = universe.submit(["sleep", "600"], np=1)
            job.send_signal(number)
            assert job.result(DEADLINE).returncode == 128 + number

    def test_many_threads_share_a_universe_and_each_gets_its_own_results(self, universe):
        def echo(number):
            program = shell('echo "$1 $N"', str(number))
            return universe.run(program, np=1, env={"N": str(number)}, capture_output=True).stdout

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert list(threads.map(echo, range(100))) == [b"%d %d\n" % (n, n) for n in range(100)]

    def test_each_job_of_a_long_queue_keeps_its_words_and_variables(self, universe, monkeypatch):
        jobs = []
        for number in range(400):
            monkeypatch.setenv("GROUP", str(number // 50))
            program = shell('echo "$GROUP $1"', str(number))
            jobs.append(universe.submit(program, np=1, capture_output=True, text=True))
        assert [job.result().stdout for job in jobs] == [f"{n // 50} {n}\n" for n in range(400)]

    def test_an_executor_makes_each_task_a_job(self, universe):
        def scale(value, *, by=1):
            return value * by + int(os.environ["PYRUN_RANK"])

        with universe.executor(np=2) as pool:
            assert isinstance(pool, concurrent.futures.Executor)
            assert list(pool.map(scale, [10, 20])) == [[10, 11], [20, 21]]
            last = pool.submit(scale, 10, by=3)
        assert last.result(0) == [30, 31]
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(scale, 1)

    def test_shutting_an_executor_down_can_drop_only_what_is_queued(self, universe, tmp_path):
        def wait_for_go():
            while not os.path.exists("go"):
                time.sleep(0.02)

        pool = universe.executor(np=2, hosts="a")
        first, second = pool.submit(wait_for_go), pool.submit(wait_for_go)
        until(first.running, "the first task to start")
        pool.shutdown(wait=False, cancel_futures=True)
        (tmp_path / "go").touch()
        assert first.result(DEADLINE) == [None, None] and second.cancelled()


class TestLifetime:
    def test_closing_a_connection_waits_for_its_jobs_and_leaves_the_universe(self, universe):
        with pyrun.connect(universe.name) as guest:
            job = guest.submit(["sleep", "0.1"], np=1)
        assert job.result(0).returncode == 0
        with pytest.raises(pyrun.UsageError, match="closed"):
            guest.submit(["true"])
        assert universe.run(["true"], np=1).returncode == 0

    def test_a_connection_that_nobody_keeps_still_finishes_its_job(self, universe, monkeypatch):
        monkeypatch.setenv("PYRUN_UNIVERSE", universe.name)
        before = set(threading.enumerate())
        assert pyrun.connect().submit(["sleep", "0.1"], np=1).result(DEADLINE).returncode == 0
        until(lambda: set(threading.enumerate()) <= before, "its thread to end")

    def test_an_exception_in_the_block_ends_the_jobs_and_the_daemons(self, tmp_path):
        with pytest.raises(KeyError), pyrun.Universe() as universe:
            job = universe.submit(waits_in("pid"), np=1)
            rank = pid_in(tmp_path / "pid")
            shepherd = processes.parent(rank)
            head = processes.parent(shepherd)
            raise KeyError
        assert job.cancelled()
        assert not any(os.path.exists(f"/proc/{pid}") for pid in (rank, shepherd, head))

    def test_a_killed_head_fails_its_futures(self, tmp_path):
        with pyrun.Universe() as universe:
            job = universe.submit(waits_in("pid"), np=1)
            rank = pid_in(tmp_path / "pid")
            os.kill(processes.parent(processes.parent(rank)), signal.SIGKILL)
            with pytest.raises(pyrun.DisconnectedError):
                job.result(DEADLINE)
            with pytest.raises(pyrun.DisconnectedError):
                universe.submit(["true"])
        until(lambda: not processes.alive(rank), "the rank to be gone")

    def test_a_name_that_is_taken_is_refused(self, universe):
        with pytest.raises(pyrun.AlreadyExistsError):
            pyrun.Universe(name=universe.name)


class TestAsyncio:
    async def test_run_and_call_go_on_side_by_side(self):
        ran, called = await asyncio.gather(
            pyrun.aio.run(shell("until [ -e go ]; do sleep 0.02; done; exit 3"), np=1),
            pyrun.aio.call(lambda: open("go", "w").close(), np=2),
        )
        assert (ran.returncode, called) == (3, [None, None])

    async def test_a_universe_has_all_the_blocking_ones_ways_to_run_a_job(self):
        async with pyrun.aio.Universe() as universe:
            jobs = [universe.submit(shell(f"exit {status}"), np=1) for status in range(3)]
            assert [result.returncode for result in await asyncio.gather(*jobs)] == [0, 1, 2]
            with pytest.raises(ZeroDivisionError):
                await universe.call(divmod, 1, 0, np=1)
            loop = asyncio.get_running_loop()
            assert await loop.run_in_executor(universe.executor(np=1), abs, -1) == [1]
        with pytest.raises(pyrun.NotFoundError):
            await pyrun.aio.connect(universe.name)

    async def test_a_cancelled_wait_is_over_only_when_its_job_is(self, universe, tmp_path):
        async with pyrun.aio.connect(universe.name) as guest:
            task = asyncio.create_task(guest.run(waits_in("pid"), np=1))
            pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not processes.alive(pid)

    async def test_cancelling_a_submitted_job_ends_it(self, universe, tmp_path):
        async with await pyrun.aio.connect(universe.name) as guest:
            job = guest.submit(waits_in("pid"), np=1)
            pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
            job.cancel()
        assert not processes.alive(pid)
