import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrun.orted.wireup.pmi import core
from pyrun.orted.wireup.pmi.core import AbortJob, Answer, Core
from pyrun.orted.wireup.pmi.engine import Engine
from pyrun.orted.wireup.pmi.engine2 import MAX_WAITING, Engine2
from pyrun.orted.wireup.pmi.wire import PmiCommand, SpawnCommand, SpawnedProgram
from pyrun.orted.wireup.pmi.wire2 import MAX_FRAME, FrameParser, Pmi2Command, StreamParser, answer
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.text import decode
from support.launches import launch_of, map_of

INIT = b"cmd=init pmi_version=2 pmi_subversion=0\n"
SPAWN = (
    b"cmd=spawn;ncmds=2;preputcount=1;ppkey0=PORT;ppval0=p;subcmd=./a;maxprocs=1;argc=2;argv0=x;"
    b"argv1=y;subcmd=b;maxprocs=3;argc=1;infokeycount=1;argv1=z;infokey0=wdir;infoval0=/;"
)
TEXTS = st.lists(st.sampled_from([b";", b"=", b"\n", b" "]) | st.binary(max_size=4)).map(
    lambda pieces: decode(b"".join(pieces))
)


def frame(body):
    return b"%-6d%s" % (len(body), body)


def ask(server, body, rank=0):
    [request] = FrameParser().feed(frame(body))
    return server.handle(rank, request)


def fields(data):
    [response] = FrameParser().feed(data)
    return response.fields


@pytest.fixture
def shared():
    return Core(launch_of(map_of([0, 0])))


@pytest.fixture
def server(shared):
    return Engine2(shared)


@given(st.lists(st.tuples(TEXTS, st.booleans()), max_size=4), st.data())
def test_any_values_arrive_whole_wherever_the_stream_is_split(puts, data):
    stream = INIT
    for value, padded_left in puts:
        written = answer(PmiCommand("put", {}), {"value": value})
        stream += written if padded_left else frame(written[6:])
    stream += frame(b"cmd=finalize;") + b"cmd=barrier_in\n"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    parser = StreamParser()
    pieces = (stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    _, *requests = [request for piece in pieces for request in parser.feed(piece)]
    assert requests == [
        *(Pmi2Command("put-response", {"rc": "0", "value": value}) for value, _ in puts),
        Pmi2Command("finalize", {}),
        PmiCommand("barrier_in", {}),
    ]


COMMANDS = "fullinit kvs-put kvs-get kvs-fence info-putnodeattr info-getnodeattr info-getjobattr "
COMMANDS += "job-getid job-connect name-publish name-lookup name-unpublish ring abort spawn"
KEYS = "key value wait jobid name port ring-left ring-right exitcode msg thrid ncmds subcmd argc"
REQUESTS = st.builds(
    lambda name, pairs: frame(f"cmd={name};{''.join(f'{k}={v};' for k, v in pairs)}".encode()),
    st.sampled_from(COMMANDS.split()),
    st.lists(st.tuples(*map(st.sampled_from, (KEYS.split(), ["", "1", "-1", "TRUE", "\0", ";"])))),
)


@given(st.lists(REQUESTS | st.binary(max_size=9) | st.binary(max_size=9).map(frame)))
def test_any_input_gives_actions_or_our_own_error(pieces):
    parser, server = FrameParser(), Engine2(Core(launch_of(map_of([0]))))
    try:
        actions = [server.handle(0, request) for piece in pieces for request in parser.feed(piece)]
    except ProtocolError as error:
        assert error.message.endswith(".")
    else:
        for action in actions:
            if isinstance(action, core.EnterBarrier):
                assert fields(action.answer(action.data))["rc"] == "0"
            elif isinstance(action, Answer) and action.data:
                assert fields(action.data)["rc"] in ("0", "1")


@pytest.mark.parametrize(
    "data",
    [
        b"%6d" % (MAX_FRAME + 1),
        b"-1    cmd=kvs-fence;",
        b"cmd=barrier_in\n",
        frame(b""),
        frame(b"key=a;cmd=kvs-get;"),
        frame(b"cmd=kvs-get;key=a"),
        frame(SPAWN.replace(b"ncmds=2", b"ncmds=3")),
        frame(SPAWN.replace(b"argc=2", b"argc=99999999999")),
    ],
    ids=["too long", "negative", "a line", "empty", "no command", "cut", "programs", "huge count"],
)
def test_nonsense_is_refused_at_once(data):
    with pytest.raises(ProtocolError):
        StreamParser().feed(INIT + data)


def test_a_spawn_may_count_its_arguments_from_0_or_1():
    [request] = FrameParser().feed(frame(SPAWN))
    programs = [
        SpawnedProgram(["./a", "x", "y"], 1, {}),
        SpawnedProgram(["b", "z"], 3, {"wdir": "/"}),
    ]
    assert request.spawn == SpawnCommand(programs, {"PORT": "p"})


def test_both_versions_have_one_store(server, shared):
    old = Engine(shared)
    old.handle(1, PmiCommand("put", {"key": "a", "value": "1;2"}))
    assert fields(ask(server, b"cmd=kvs-get;key=a;").data)["value"] == "1;2"
    ask(server, b"cmd=kvs-put;key=b;value=two\nlines;")
    assert old.handle(1, PmiCommand("get", {"key": "b"})).data.count(b"\n") == 1


def test_those_that_wait_for_an_attribute_get_it_once_and_by_thread(server):
    for thread in b"0x1", b"0x2":
        waiting = ask(server, b"cmd=info-getnodeattr;thrid=%s;key=a;wait=TRUE;" % thread, 1)
        assert waiting == Answer(b"")
    assert ask(server, b"cmd=info-putnodeattr;key=b;value=v;").others == []
    woken = ask(server, b"cmd=info-putnodeattr;key=a;value=v;").others
    assert [(rank, fields(data)) for rank, data in woken] == [
        (1, {"thrid": thread, "rc": "0", "found": "TRUE", "value": "v"})
        for thread in ("0x1", "0x2")
    ]
    assert ask(server, b"cmd=info-putnodeattr;key=a;value=w;").others == []


def test_attributes_and_waits_are_bounded(server, monkeypatch):
    monkeypatch.setattr(core, "MAX_STORED", 10)
    assert fields(ask(server, b"cmd=info-putnodeattr;key=a;value=0123456789;").data)["rc"] == "1"
    for _ in range(MAX_WAITING):
        ask(server, b"cmd=info-getnodeattr;key=a;wait=TRUE;")
    with pytest.raises(ProtocolError):
        ask(server, b"cmd=info-getnodeattr;key=a;wait=TRUE;")


def test_an_abort_of_mpichs_own_client_survives_a_bare_semicolon(server):
    assert ask(server, b"cmd=abort;exitcode=7;message=bad; very bad;") == AbortJob(7, "bad")
