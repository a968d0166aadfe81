import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrun.orted.wireup.pmi.wire import MAX_LINE, Parser, PmiCommand, SpawnCommand, SpawnedProgram
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.text import encode

PUT = b"cmd=put kvsname=job key=P0-card value=a=b$c#[1] d=e\n"
SPAWN = (
    b"mcmd=spawn\nnprocs=1\nexecname=./a\ntotspawns=2\nspawnssofar=1\narg1=two  words\nargcnt=1\n"
    b"preput_num=1\npreput_key_0=PORT\npreput_val_0=tag#0$\ninfo_num=0\nendcmd\n"
    b"mcmd=spawn\nnprocs=3\nexecname=b\ntotspawns=2\nspawnssofar=2\nargcnt=0\n"
    b"info_num=1\ninfo_key_0=wdir\ninfo_val_0=/a=b\nendcmd\n"
)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_requests_may_be_split_anywhere(size):
    parser, data = Parser(), PUT + SPAWN + b"cmd=barrier_in\ncmd=unfinished"
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [request for piece in pieces for request in parser.feed(piece)] == [
        PmiCommand("put", {"kvsname": "job", "key": "P0-card", "value": "a=b$c#[1] d=e"}),
        SpawnCommand(
            [
                SpawnedProgram(["./a", "two  words"], 1, {}),
                SpawnedProgram(["b"], 3, {"wdir": "/a=b"}),
            ],
            {"PORT": "tag#0$"},
        ),
        PmiCommand("barrier_in", {}),
    ]


def test_an_abort_of_several_lines_is_one_request_wherever_it_is_split():
    message = "Fatal error in f: bad exitcode=1 value=2, error stack:"
    data = PUT + f"cmd=abort exitcode=876242694 message={message}\n".encode()
    data += b"f(63826): MPI_Send(buf=0x7f, count=1) failed\n\ncmd=finalize\nf(63780).: Invalid rank"
    for cut in range(len(data)):
        parser = Parser()
        _, *rest = parser.feed(data[:cut]) + parser.feed(data[cut:])
        assert rest == [PmiCommand("abort", {"exitcode": "876242694", "message": message})]


def test_a_name_keeps_its_spaces_and_its_bytes():
    [request] = Parser().feed(b"cmd=publish_name service=my \xff ocean port=p\n")
    assert (encode(request.text("service")), request.text("port")) == (b"my \xff ocean", "p")


@pytest.mark.parametrize(
    "data",
    [
        b"hello\n",
        b"x" * (MAX_LINE + 1),
        b"mcmd=spawn\nendcmd\n",
        SPAWN.replace(b"argcnt=1", b"argcnt=99999999999"),
        SPAWN.replace(b"nprocs=1", b"nprocs=one"),
        b"mcmd=spawn\n" + (b"a=" + b"x" * 100_000 + b"\n") * 50,
    ],
    ids=["no command", "endless line", "empty block", "huge count", "no number", "endless block"],
)
def test_nonsense_is_refused(data):
    with pytest.raises(ProtocolError):
        Parser().feed(data)


@given(st.lists(st.sampled_from((PUT + SPAWN).splitlines(keepends=True)) | st.binary(max_size=9)))
def test_any_input_gives_requests_or_our_own_error(pieces):
    try:
        requests = Parser().feed(b"".join(pieces))
    except ProtocolError as error:
        assert error.message.endswith(".")
    else:
        assert all(isinstance(request, PmiCommand | SpawnCommand) for request in requests)


def test_a_count_that_no_message_could_carry_is_refused():
    spawn = b"mcmd=spawn\nnprocs=%d\nexecname=a\ntotspawns=1\nspawnssofar=1\nendcmd\n" % 10**20
    with pytest.raises(ProtocolError, match="for its nprocs"):
        Parser().feed(spawn)
