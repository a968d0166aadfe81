"""Separate runs that share a name server."""

import signal

from support.ranks import rank_program
from support.universes import name_server


def test_scopes_are_tried_in_order_and_a_name_is_its_owners(pyrun):
    owner = rank_program("""
        me.publish("ocean", "global")
        assert me.lookup("done", timeout=60) == 1
    """)
    other = rank_program("""
        assert me.lookup("ocean", timeout=60) == "global"
        with raises(pyrun.AlreadyExistsError, "'ocean'", "rank 0"):
            me.publish("ocean", "again")
        with raises(pyrun.AccessError, "'ocean'"):
            me.unpublish("ocean")
        with raises(pyrun.NotFoundError, "local scope"):
            me.lookup("ocean", scope="local")
        me.publish("ocean", "local", scope="local")
        assert me.lookup("ocean") == "local"
        assert me.lookup("ocean", scope=["global", "local"]) == "global"
        with raises(pyrun.WaitTimeoutError, "local or global"):
            me.lookup("land", timeout=0.05)
        me.publish("done", 1, lifetime="universe", once=True)
    """)
    with name_server(pyrun) as flags:
        first = pyrun.start(flags, "-np", 1, owner)
        pyrun.ok(flags, "-np", 1, other)
        first.finished().expect(0)


def test_a_run_that_is_killed_leaves_only_what_was_to_persist(pyrun):
    doomed = rank_program("""
        me.publish("brief", 1, lifetime="job")
        me.publish("lasting", 2, lifetime="universe")
        report()
        time.sleep(600)
    """)
    heir = rank_program("""
        assert me.lookup("lasting") == 2
        with raises(pyrun.NotFoundError, "'brief'"):
            me.lookup("brief")
    """)
    with name_server(pyrun) as flags:
        server = set(pyrun.survivors())
        job = pyrun.start(flags, "-np", 1, doomed)
        job.until_ranks_report(1)
        job.send_signal(signal.SIGKILL)
        job.until(lambda: set(pyrun.survivors()) <= server, "only the server to be left")
        pyrun.ok(flags, "-np", 1, heir)


def test_a_wait_ends_with_an_error_when_the_server_goes(pyrun):
    program = rank_program("""
        me.publish("here", 1)
        report()
        with raises(pyrun.DisconnectedError, "name server", "--names-only"):
            me.lookup("never", timeout=None)
    """)
    with name_server(pyrun) as flags:
        job = pyrun.start(flags, "-np", 1, program)
        job.until_ranks_report(1)
    job.finished().expect(0)
