import struct

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.protocol import tree
from pyrun.protocol.calls import Call, Refusal, Reply, Routed
from pyrun.protocol.client import Submit
from pyrun.protocol.errors import NotFoundError, ProtocolError, PyrunError
from pyrun.protocol.frames import MAX_FRAME, FrameReader, encode, pack, unpack
from pyrun.protocol.job import App, JobSpec, ShippedFile
from pyrun.protocol.placement import Placement
from pyrun.protocol.services import Port

SPEC = JobSpec([App(["a\udcff", ""], "/", {"k.e": "é"})], Placement(), limits={7: (1024, -1)})
RECORDS = [
    Submit(1, SPEC),
    tree.Output(1, 0, 2, 1, 0.5, b"\x00\xff line\n"),
    tree.Release(1, 0, "fence", 0, b""),
    Routed("a", "", Reply(3, Port(80), None, True)),
]
STREAM = b"".join(piece for record in RECORDS for piece in encode(record))


def frame(value):
    body = msgpack.packb(value)
    return struct.pack("!II", len(body), 0) + body


def read(*pieces):
    reader = FrameReader()
    return [record for piece in pieces for record in reader.feed(piece)]


def test_a_stream_may_be_cut_anywhere():
    for cut in range(len(STREAM)):
        assert read(STREAM[:cut], STREAM[cut:]) == RECORDS


def test_a_stream_may_come_byte_by_byte():
    assert read(*(bytes([byte]) for byte in STREAM)) == RECORDS


def test_large_data_is_attached_as_it_is_at_any_depth():
    first, second = b"a" * 20_000, b"b" * 30_000
    files = [ShippedFile("a", 0, first), ShippedFile("c", 0, b"c"), ShippedFile("b", 0, second)]
    records = [Submit(1, SPEC.replace(ship=files)), tree.Release(1, 0, "fence", 0, first), *RECORDS]
    pieces = [piece for record in records for piece in encode(record)]
    assert [id(piece) for piece in pieces if len(piece) > 1000] == [
        id(first),
        id(second),
        id(first),
    ]
    stream = b"".join(pieces)
    for step in 1, 7, 4096, 20_008, 25_000, len(stream):
        assert read(*(stream[at : at + step] for at in range(0, len(stream), step))) == records


def test_attachments_count_towards_the_limit_of_their_record():
    with pytest.raises(ProtocolError, match="passes the limit"):
        read(struct.pack("!II", 0, 20_000), bytes(20_000), struct.pack("!II", 0, MAX_FRAME))


def test_a_record_that_names_a_missing_attachment_is_refused():
    *attachment, _ = encode(tree.Release(1, 0, "fence", 0, bytes(20_000)))
    record = frame([tree.Release._tag, 1, 0, "fence", 0, msgpack.ExtType(0, b"\1")])
    for before in [], attachment:
        with pytest.raises(ProtocolError):
            read(*before, record)


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(ProtocolError, match="passes the limit"):
        read(struct.pack("!II", 10, MAX_FRAME))


@pytest.mark.parametrize(
    "value",
    [
        {"job": 1},
        [],
        ["tree.NoSuchThing", 1],
        ["os.system", "true"],
        ["../job.App"],
        ["tree.Credit", 1],
        ["tree.Credit", 1, 0, 2, 3],
        ["tree.Credit", 1, 0, "2"],
        ["tree.Credit", 1, 0, True],
        ["job.App", ["x", 1], "/", {}, None, False],
        ["job.App", ["x"], "/", {"k": None}, None, False],
        ["calls.Routed", "a", "b", ["tree.Forget", 1, 0]],
    ],
)
def test_a_record_of_the_wrong_shape_is_refused(value):
    with pytest.raises(ProtocolError):
        read(frame(value))


def test_records_nested_without_end_are_refused():
    body = b"\x95\xaacalls.Call\x01" * 500 + b"\xc0" + b"\xc0\xc0" * 500
    with pytest.raises(ProtocolError):
        read(struct.pack("!II", len(body), 0) + body)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(STREAM) - 1), st.integers(0, 255)), max_size=4))
def test_a_damaged_stream_gives_records_or_our_own_error(damage):
    data = bytearray(STREAM)
    for place, byte in damage:
        data[place] = byte
    try:
        records = read(bytes(data))
    except ProtocolError:
        return
    assert all(type(unpack(pack(record))) is type(record) for record in records)


def test_a_record_checks_its_arguments_and_copies_with_changes():
    assert Call(1, Port(2)).replace(rank=3) == Call(1, Port(2), None, 3)
    for wrong in (lambda: Call(1), lambda: Port(1, 2, True, 4), lambda: Port(1, other=2)):
        with pytest.raises(TypeError):
            wrong()


def test_an_error_keeps_its_class_on_the_wire():
    error = unpack(pack(Refusal.of(NotFoundError("No such name.", "Publish it.")))).error()
    assert type(error) is NotFoundError
    assert (error.message, error.remedy) == ("No such name.", "Publish it.")
    assert type(Refusal("REFUSED", "From another release.").error()) is PyrunError
