"""The rank API, in real ranks. Each program asserts for itself; a failure shows in the report."""

import signal
import sys

import pytest

from support.imports import assert_not_loaded
from support.programs import python
from support.ranks import aio_program, rank_program
from support.ways import ways

THREE_NODES = ["--launcher", "local", "--fanout", 1, "-H", "a:2,b:1,c:1", "-np", 4]
TWO_NODES = ["--launcher", "local", "-H", "a:1,b:1", "-np", 2]


@pytest.mark.slow
def test_ranks_know_their_job_and_exchange_values_across_nodes(pyrun):
    program = rank_program("""
        assert (me.rank, me.size) == (rank, 4) and pyrun.init() is me and me.parent() is None
        assert [me.peer(r).node for r in range(4)] == list("aabc") and me.node == "aabc"[rank]
        assert me.local_peers() == [[0, 1], [0, 1], [2], [3]][rank]
        assert (me.local_rank, me.local_size) == [(0, 2), (1, 2), (0, 1), (0, 1)][rank]
        assert me.locality(0) == ["node", "node", "remote", "remote"][rank]
        assert me.peer(rank).cpus is None and len(me.topology().hwthread) > 0
        assert [me.peer(r).app for r in range(4)] == [0] * 4

        for round, collect in enumerate([True, False, rank % 2 == 0, True]):
            me.put("key", {"round": round, rank: b"\\xff"})
            me.fence(collect=collect)
            assert [me.get(r, "key") for r in range(4)] == [
                {"round": round, r: b"\\xff"} for r in range(4)
            ]
            me.barrier()
        with raises(pyrun.NotFoundError, "Rank 3", "'typo'"):
            me.get(3, "typo")
        with raises(pyrun.WaitTimeoutError, "Rank 3", "'typo'"):
            me.get(3, "typo", timeout=0.01)
        me.put("late", rank)
        assert me.get(3 - rank, "late", timeout=None) == 3 - rank
        assert me.allgather([rank] * rank) == [[], [1], [2, 2], [3, 3, 3]]
        assert me.allgather(bytes([rank]) * 3_000_000)[2] == b"\\2" * 3_000_000
        say("done")
    """)
    assert pyrun.ok(THREE_NODES, program).lines == ["done"] * 4


def test_messages_are_matched_by_source_and_tag_and_keep_their_order(pyrun):
    program = rank_program("""
        if rank:
            for number in range(50):
                me.send(0, number, tag=number % 2)
            me.send(0, "last", tag=7)
        else:
            assert sorted(me.recv(tag=7).source for _ in range(3)) == [1, 2, 3]
            assert [me.recv(3, tag=1).value for _ in range(25)] == list(range(1, 50, 2))
            assert [me.recv(2).value for _ in range(50)] == list(range(50))
            assert me.recv(1, timeout=0) == pyrun.Message(1, 0, 0)
            assert len([me.recv() for _ in range(74)]) == 74
            with raises(pyrun.WaitTimeoutError, "any rank"):
                me.recv(timeout=0)
            say("done")
        me.barrier()
    """)
    assert pyrun.ok(THREE_NODES, program).lines == ["done"]


def test_a_wait_on_a_rank_that_has_exited_raises_but_what_it_left_is_kept(pyrun):
    program = rank_program("""
        if rank:
            me.put("will", rank)
            me.send(0, "farewell", tag=1)
            me.recv(0)
        else:
            for peer in 1, 3:
                me.send(peer, "go")
                with raises(pyrun.DisconnectedError, f"Rank {peer} has exited"):
                    me.recv(peer, tag=2)
                with raises(pyrun.DisconnectedError, f"Rank {peer} has exited"):
                    me.send(peer, "anybody there?")
                assert me.recv(peer).value == "farewell" and me.get(peer, "will") == peer
            me.send(2, "go")
            with raises(pyrun.DisconnectedError, "Rank 2 has exited"):
                me.get(2, "never", timeout=None)
            with raises(pyrun.DisconnectedError, "Every other rank"):
                me.recv(tag=2)
            say("done")
    """)
    assert pyrun.ok(THREE_NODES, program).lines == ["done"]


def test_a_peer_that_never_used_the_api_is_seen_to_have_exited(pyrun):
    waiter = rank_program("""
        assert me.peer(1).app == 1
        with raises(pyrun.DisconnectedError, "Rank 1"):
            me.recv(1)
    """)
    pyrun.ok("--launcher", "local", "-H", "a:1,b:1", "-np", 1, waiter, ":", "-np", 1, "true")


def test_a_rank_that_skips_a_barrier_fails_the_job(pyrun):
    pyrun(TWO_NODES, rank_program("rank or me.barrier()")).expect(1, "rank 1", "barrier")


def test_a_collective_can_be_resumed_after_a_timeout_and_a_mismatch_is_an_error(pyrun):
    program = rank_program("""
        if rank == 0:
            with raises(pyrun.WaitTimeoutError, "allgather"):
                me.allgather("first", timeout=0.01)
            with raises(pyrun.UsageError, "repeat"):
                me.barrier()
            me.send(1, "come")
        else:
            me.recv(0)
        assert me.allgather("first") == ["first", "first"]
        with raises(pyrun.UsageError, "allgather() and barrier()"):
            me.allgather(1) if rank else me.barrier()
        me.barrier()
    """)
    pyrun.ok("-np", 2, program)


def test_wrong_arguments_and_limits_fail_only_their_own_call(pyrun):
    program = rank_program("""
        for call in [
            lambda: me.get(1, "key"),
            lambda: me.peer(-1),
            lambda: me.put(3, "value"),
            lambda: me.put("key", object()),
            lambda: me.send(0, 1, tag="seven"),
            lambda: me.recv(timeout="soon"),
            lambda: me.recv(timeout=float("nan")),
            lambda: me.abort(256),
            lambda: me.spawn("worker.py --fast"),
            lambda: me.spawn(None),
            lambda: me.spawn(["true"], hosts=2),
            lambda: me.spawn(["true"], env=["A=1"]),
            lambda: me.registry.execute([]),
            lambda: me.registry.get("s", where=5),
            lambda: me.registry.add_trigger("s", "t", 5),
            lambda: me.registry.wait_trigger("s", "t", attach=None),
            lambda: me.publish("", 1),
            lambda: me.publish("name", 1, lifetime="ever"),
            lambda: me.registry.put("s", 3, {"k": 1}),
            lambda: me.registry.put("s", "t", ["k"]),
            lambda: me.registry.get("s", where=("k", "<", 3)),
            lambda: me.registry.subscribe("s", kinds=["moved"]),
            lambda: me.registry.subscribe(None),
            lambda: me.registry.add_trigger("s", "t", [pyrun.Counter("c", "n", at_least=1.5)]),
            lambda: me.registry.add_trigger("s", "t", [pyrun.Counter("c", "n")]),
        ]:
            with raises(pyrun.UsageError):
                call()
        with raises(pyrun.LimitError, "16,777,216"):
            me.put("key", bytes(17 << 20))
        with raises(pyrun.LimitError, "unread"):
            for _ in range(5):
                me.send(0, bytes(15 << 20))
        me.recv()
        me.send(0, bytes(15 << 20))
        with raises(pyrun.LimitError, "1,048,576"):
            me.registry.put("s", "t", {"k": bytes(2 << 20)})
        me.barrier()
    """)
    pyrun.ok("-np", 1, program)


@pytest.mark.parametrize("status", [0, 7])
def test_abort_ends_the_job_with_its_status_and_message(pyrun, status):
    program = rank_program(f"""
        if rank == 1:
            print("not flushed", end="")
            me.abort({status}, "the mesh is inside out")
        wait()
    """)
    result = pyrun("-np", 2, program).expect(status, "the mesh is inside out")
    assert result.stdout == "not flushed"


def test_bound_ranks_know_their_cpus_and_what_they_share(pyrun):
    program = rank_program("""
        assert set(me.peer(rank).cpus) == os.sched_getaffinity(0)
        assert me.locality(rank) == "hwthread"
        ours, theirs = me.peer(rank).cpus, me.peer(1 - rank).cpus
        assert (me.locality(1 - rank) == "hwthread") == (ours == theirs)
    """)
    pyrun.ok("-np", 2, "--oversubscribe", "--bind-to", "hwthread:overload-allowed", program)


@ways("plain", "preload")
def test_threads_and_forked_children_may_share_the_handle(pyrun):
    program = rank_program("""
        from concurrent.futures import ThreadPoolExecutor

        if not (child := os.fork()):
            me.send(rank, "from the child", tag=99)
            os._exit(0)
        assert me.recv(rank, tag=99).value == "from the child" and os.wait()[1] == 0

        def converse(tag):
            for number in range(100):
                me.send(1 - rank, number, tag=tag)
                assert me.recv(1 - rank, tag=tag).value == number
                me.registry.increment("s", "all", "count")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, range(4)))
        me.barrier()
        assert me.registry.get("s")[0].values == {"count": 800}
    """)
    pyrun.ok("-np", 2, program)


def test_the_asyncio_form_runs_calls_side_by_side_and_a_cancelled_recv_loses_nothing(pyrun):
    program = aio_program("""
        assert await pyrun.aio.init() is me and (await me.peer(1)).node == "b"
        waits = asyncio.gather(me.recv(tag=2), me.recv(tag=1), me.lookup(f"n{rank}", timeout=None))
        await me.barrier()
        await me.publish(f"n{1 - rank}", [rank])
        await asyncio.gather(me.send(1 - rank, "one", tag=1), me.send(1 - rank, "two", tag=2))
        two, one, found = await waits
        assert (one.value, two.value, found) == ("one", "two", [1 - rank])

        for number in range(20):
            await me.send(rank, number)
            receiving = asyncio.create_task(me.recv(rank))
            await asyncio.sleep(0)  # It has asked, and the answer is on its way.
            receiving.cancel()
            await asyncio.wait([receiving])
        assert [(await me.recv(rank, timeout=30)).value for _ in range(20)] == list(range(20))

        async with await me.registry.subscribe("s", existing=True) as events:
            await me.registry.put("s", f"{rank}", {"here": True})
            assert {(await anext(events)).tokens[0] for _ in range(2)} == {"0", "1"}
        assert await me.allgather(rank) == [0, 1]
    """)
    assert pyrun.ok(TWO_NODES, program, env={"PYTHONWARNINGS": "error"}).stderr == ""


@pytest.mark.parametrize(
    "program",
    [
        rank_program('say("waiting"); me.lookup("never", timeout=None)'),
        aio_program('say("waiting"); await me.lookup("never", timeout=None)'),
    ],
    ids=["blocking", "asyncio"],
)
def test_a_wait_raises_when_the_daemon_is_gone(pyrun, program):
    """The waiter borrows a rank's variables, for a true rank would be killed with its job."""
    job = pyrun.start("-np", 1, "sh", "-c", "env | grep ^PYRUN_; echo ready; exec sleep 600")
    job.until_output("^ready")
    variables = dict(line.split("=", 1) for line in job.stdout.splitlines()[:-1])
    waiter = pyrun.spawn(program, env=variables)
    waiter.until_output("waiting")
    job.send_signal(signal.SIGKILL)
    waiter.finished().expect(1, "DisconnectedError")
    pyrun.until_no_survivors()
    pyrun.run(program, env=variables).expect(1, "cannot reach its node daemon")


def test_a_rank_spawns_a_job_and_they_meet_in_the_registry(pyrun):
    child = rank_program("""
        note = {"size": me.size, "node": me.node, "word": os.environ["WORD"]}
        me.registry.put(f"job/{me.parent()}", f"child {rank}", note, lifetime="job")
        me.lookup("seen", timeout=None)
    """)
    parent = rank_program(f"""
        with me.registry.subscribe(me.job_segment) as events:
            child = me.spawn({child!r}, np=2, hosts="b", env={{"WORD": "hello"}})
            for _ in range(child.size):
                event = events.receive()
                assert event.job == child.job != me.job
                say(*event.tokens, *event.values.values())
        with raises(pyrun.PyrunError, "no-such-host"):
            me.spawn(["true"], hosts=["no-such-host"])
        with me.registry.subscribe("universe", f"job={{child.job}}", kinds="deleted") as ends:
            me.publish("seen", True)
            assert ends.receive().values["state"] == "ended"
    """)
    result = pyrun.ok("--launcher", "local", "-H", "a:1,b:2", "-np", 1, parent)
    assert result.lines == ["child 0 2 b hello", "child 1 2 b hello"]


def test_outside_pyrun_there_is_a_working_world_of_one(pyrun):
    program = """if True:
        import asyncio, pyrun
        me = pyrun.init()
        assert (me.rank, me.size, me.local_rank, me.local_size) == (0, 1, 0, 1)
        me.put("key", 1); me.fence(); me.barrier(); me.send(0, "note", tag=3)
        assert (me.get(0, "key"), me.allgather("x"), me.recv(tag=3).value) == (1, ["x"], "note")
        assert me.peer(0).node == me.node and me.local_peers() == [0]
        me.publish("ocean", 5)
        me.registry.put(me.job_segment, "t", {"k": 2})

        async def main():
            twin = await pyrun.aio.init()
            print(await twin.lookup("ocean"), await twin.registry.get(twin.job_segment))

        asyncio.run(main())
    """
    result = pyrun.run(sys.executable, "-W", "error", "-c", program).expect(0)
    assert (result.stdout, result.stderr) == ("5 [Entry(tokens=['t'], values={'k': 2})]\n", "")
    pyrun.until_nothing_is_left()
    aborting = "import pyrun; pyrun.init().abort(3, 'enough')"
    pyrun.run(sys.executable, "-c", aborting).expect(3, "enough")


@pytest.mark.parametrize(
    ("variables", "fact"),
    [
        ({"OMPI_COMM_WORLD_SIZE": 2}, "Open MPI"),
        ({"PMI_SIZE": 2}, "mpiexec"),
        ({"SLURM_STEP_NUM_TASKS": 2}, "srun"),
        ({"WORLD_SIZE": 2}, "torchrun"),
        ({"PYRUN_SIZE": 2}, "PYRUN_RANK_SOCKET"),
    ],
)
def test_under_another_launcher_init_says_so(pyrun, variables, fact):
    program = [sys.executable, "-c", "import pyrun; pyrun.init()"]
    pyrun.run(program, env=variables).expect(1, "UsageError", fact)


def test_init_imports_nothing_heavy(pyrun):
    program = python("""
        before = set(sys.modules)
        import pyrun
        pyrun.init().barrier()
        say(*set(sys.modules) - before)
    """)
    loaded = set(pyrun.ok("-np", 1, program).stdout.split())
    heavy = {"asyncio", "click", "dataclasses", "inspect", "json", "pathlib", "ssl", "threading"}
    assert "pyrun.rank.me" in loaded
    ours = "pyrun.rank.registry", "pyrun.protocol.jobmap", "pyrun.client.heads"
    assert_not_loaded(loaded, *heavy, "socket", *ours)
