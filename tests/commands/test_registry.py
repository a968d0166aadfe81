"""The registry as ranks use it. Its rules are tested in tests/orted/head/registry/."""

from support.programs import EXAMPLES
from support.ranks import rank_program
from support.ways import ways

TWO_NODES = ["--launcher", "local", "-H", "a:1,b:1", "-np", 2]


def test_every_call_of_the_registry_works_from_another_node(pyrun):
    program = rank_program("""
        from pyrun import Compound, Counter, Entry, Query

        registry = me.registry
        registry.put("pool", ["worker", f"w{rank}"], {"load": 3 * rank, "host": me.node})
        me.barrier()
        if rank == 1:
            w1 = Entry(["w1", "worker"], {"load": 3, "host": "b"})
            assert registry.get("pool", "w1") == [w1]
            assert registry.get("pool", "w?", none_of="w0") == [w1]
            assert registry.get("pool", where=[("load", ">", 1)]) == [w1]
            assert registry.get("pool", where={"host": "b"}, keys="l*")[0].values == {"load": 3}
            assert registry.delete("pool", any_of=[]) == 0
            assert registry.segments() == [me.job_segment, "pool", "universe"]
            assert registry.tokens("pool") == ["w0", "w1", "worker"]
            with raises(pyrun.AlreadyExistsError, "'load'"):
                registry.put("pool", w1.tokens, {"new": 0, "load": 0}, overwrite=False)
            with raises(pyrun.NotFoundError, "Command 2 of 2", "load == 4"):
                registry.execute(Compound().delete("pool").require("pool", where={"load": 4}))
            swap = Compound().require("pool", "w1").decrement("pool", w1.tokens, "load", 2)
            assert registry.execute(swap) == [[w1], 1]

            counters = [Counter("in", "n"), Counter("out", "n")]
            registry.add_trigger("pool", "even", counters, once=False)
            with registry.watch_trigger("pool", "even", attach=Query("w0", keys="host")) as firings:
                for count in 1, 2:
                    assert registry.increment("pool", "in", "n") == count
                    with raises(pyrun.WaitTimeoutError, "'even'"):
                        firings.receive(timeout=0)
                    registry.increment("pool", "out", "n")
                    assert firings.receive() == ([count] * 2, [(["w0", "worker"], {"host": "a"})])
                assert registry.wait_trigger("pool", "even", timeout=0).counts == [2, 2]

                dump = registry.dump("pool")
                assert [len(dump.entries["pool"]), dump.segments[0].entries] == [4, 4]
                assert [(t.name, t.counts, t.fired) for t in dump.triggers] == [("even", [2, 2], 2)]
                assert [(s.trigger, s.rank) for s in dump.subscriptions] == [("even", 1)]
                registry.cancel_trigger("pool", "even")
                with raises(pyrun.NotFoundError, "cancelled"):
                    firings.receive()
            registry.delete_segment("pool")
            assert list(registry.dump().entries) == [me.job_segment, "universe"]

            nodes = registry.get("universe", "node", keys=["name", "state"])
            assert [node.values for node in nodes] == [{"name": n, "state": "up"} for n in "ab"]
            [job] = registry.get("universe", f"job={me.job}")
            assert (job.values["state"], job.values["size"]) == ("running", 2)
            with raises(pyrun.AccessError, "read-only"):
                registry.delete("universe")
            say("done")
    """)
    assert pyrun.ok(TWO_NODES, program).lines == ["done"]


def test_a_reader_misses_no_event_and_one_that_stalls_is_dropped(pyrun):
    program = rank_program("""
        COUNT = 150
        if rank == 1:
            reader = me.registry.subscribe("s", kinds=["added", "changed", "subscribed"])
            stalled = me.registry.subscribe("s")
            assert reader.receive() == ("subscribed", [], {}, me.job, 1)
        me.barrier()
        for number in range(COUNT):
            if rank == 0:
                me.registry.put("s", "t", {"number": number, "load": bytes(500_000)})
            else:
                assert reader.receive().values["number"] == number
            if number % 50 == 0:
                me.barrier()
        if rank == 1:
            seen = []
            with raises(pyrun.LimitError, "dropped"):
                seen += (event.values["number"] for event in stalled)
            assert seen == [0]
            reader.cancel()
            assert list(reader) == [] and me.registry.dump(entries=False).subscriptions == []
    """)
    pyrun.ok("-np", 2, program)


def test_what_a_rank_owns_goes_when_it_exits(pyrun):
    program = rank_program("""
        if rank == 1:
            me.registry.put("s", "alive", {"pid": os.getpid()}, lifetime="rank")
            me.registry.put("s", "result", {"answer": 42})
            me.registry.add_trigger("s", "t", pyrun.Counter("c", "n", at_least=1), lifetime="rank")
            me.publish("mine", 1)
            me.publish("ours", 2, lifetime="job")
            me.barrier()
            me.recv(0)
        else:
            me.barrier()
            events, firings = me.registry.subscribe("s"), me.registry.watch_trigger("s", "t")
            me.send(1, "go")
            assert events.receive()[:2] == ("deleted", ["alive"])
            with raises(pyrun.NotFoundError, "rank 1"):
                firings.receive()
            assert me.registry.tokens("s") == ["result"]
            while len(me.names()) > 1:
                time.sleep(0.01)
            assert me.lookup("ours") == 2
    """)
    pyrun.ok(TWO_NODES, program)


@ways("universe")
def test_only_what_persists_outlasts_a_job(pyrun, request):
    segment = request.node.name
    first = rank_program(f"""
        for lifetime in "rank", "job", "universe":
            me.registry.put({segment!r}, lifetime, {{"job": me.job}}, lifetime=lifetime)
            me.publish({segment!r} + lifetime, 1, lifetime=lifetime)
        me.registry.put(me.job_segment, "t", {{"k": 1}})
    """)
    second = rank_program(f"""
        [entry] = me.registry.take({segment!r})
        assert entry.tokens == ["universe"]
        assert f"job/{{entry.values['job']}}" not in me.registry.segments()
        assert me.registry.get("universe", f"job={{entry.values['job']}}") == []
        me.unpublish({segment!r} + "universe")
        assert not [each for each in me.names() if each.name.startswith({segment!r})]
    """)
    pyrun.ok("-np", 1, first)
    pyrun.ok("-np", 1, second)


def test_a_restarted_job_finds_only_what_was_to_persist(pyrun):
    program = rank_program("""
        attempt = me.registry.increment("s", "attempts", "n", lifetime="universe")
        assert me.registry.increment(me.job_segment, "work", "n") == 1
        me.publish("name", attempt, lifetime="job")
        say(attempt)
        sys.exit(attempt < 2)
    """)
    assert pyrun.ok("-np", 1, "--max-restarts", 1, program).lines == ["1", "2"]


def test_the_work_queue_example_runs_on_pretend_nodes(pyrun):
    result = pyrun.ok("--launcher", "local", "-H", "a,b", "-np", 3, EXAMPLES / "work_queue.py")
    assert result.stdout == "17984 primes below 200000, in 40 slices\n"
