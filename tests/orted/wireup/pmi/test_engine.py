import pytest

from pyrun.orted.wireup.pmi import core
from pyrun.orted.wireup.pmi.core import AbortJob, Core
from pyrun.orted.wireup.pmi.engine import Engine, answer_from_head
from pyrun.orted.wireup.pmi.wire import Parser, SpawnCommand, SpawnedProgram
from pyrun.protocol.calls import Refusal, Reply
from pyrun.protocol.errors import NotFoundError, ProtocolError
from pyrun.protocol.names import Published
from support.launches import launch_of, map_of

MISS = b"cmd=get_result rc=-1 msg=key_not_found\n"


def ask(server, line, rank=0):
    [request] = Parser().feed(line + b"\n")
    return server.handle(rank, request)


def get(server, key):
    return ask(server, b"cmd=get kvsname=k key=" + key).data


@pytest.fixture
def shared():
    return Core(launch_of(map_of([0, 1]), preput={"PARENT": "port"}))


@pytest.fixture
def server(shared):
    return Engine(shared)


def test_a_put_reaches_other_nodes_with_the_next_barrier_and_only_once(server):
    other = Engine(Core(launch_of(map_of([0, 1]))))
    ask(server, b"cmd=put kvsname=k key=card value=\xff=1")
    assert get(other, b"card") == MISS
    barrier = ask(other, b"cmd=barrier_in", 1)
    data = barrier.data + ask(server, b"cmd=barrier_in").data
    assert barrier.answer(data) == b"cmd=barrier_out rc=0\n"
    assert get(other, b"card") == b"cmd=get_result rc=0 msg=success value=\xff=1\n"
    assert ask(server, b"cmd=barrier_in").data == b""


def test_the_store_starts_with_the_mapping_and_the_parents_keys(server):
    assert get(server, b"PMI_process_mapping").endswith(b"value=(vector,(0,2,1))\n")
    assert get(server, b"PARENT").endswith(b"value=port\n")


def test_a_full_store_refuses_the_put(server, monkeypatch):
    monkeypatch.setattr(core, "MAX_STORED", 10)
    assert b"rc=-1" in ask(server, b"cmd=put kvsname=k key=card value=0123456789").data
    assert get(server, b"card") == MISS


def test_a_rank_is_initialized_between_init_and_finalize(server, shared):
    ask(server, b"cmd=init pmi_version=1 pmi_subversion=1")
    assert shared.initialized == {0}
    ask(server, b"cmd=finalize")
    assert shared.initialized == set()


def test_an_abort_carries_its_code_and_message(server):
    assert ask(server, b"cmd=abort exitcode=-1 message=out of luck") == AbortJob(-1, "out of luck")


def test_a_spawn_honours_its_directory_and_hosts(server):
    program = SpawnedProgram(["./a"], 2, {"wdir": "sub", "host": "a:2,b[1-2],fd00::1"})
    spawn = server.handle(0, SpawnCommand([program], {})).request
    assert (spawn.apps[0].cwd, spawn.keys) == ("sub", [{"host": "a:2,b[1-2],fd00::1"}])


def test_a_spawn_looks_for_its_program_in_the_path_given(server):
    spawn = server.handle(
        0, SpawnCommand([SpawnedProgram(["a", "b"], 1, {"path": "/opt"})], {})
    ).request
    assert spawn.apps[0].argv == ["/opt/a", "b"]


@pytest.mark.parametrize("line", [b"cmd=dance", b"cmd=get", b"cmd=init pmi_version=3"])
def test_what_is_not_pmi_1_is_refused(server, line):
    with pytest.raises(ProtocolError):
        ask(server, line)


@pytest.mark.parametrize("value", [b"a\ncmd=finalize_ack", b"", b"x" * 2000])
def test_a_published_value_that_no_line_can_hold_fails_the_lookup(value):
    reply = Reply(1, Published("name", value, "text", "local", 1, 0))
    assert answer_from_head("lookup_result", reply).startswith(b"cmd=lookup_result rc=1 ")


def test_a_refusal_is_one_word():
    reply = Reply(1, refusal=Refusal.of(NotFoundError("No such name.")))
    assert answer_from_head("lookup_result", reply) == b"cmd=lookup_result rc=1 msg=NotFoundError\n"
