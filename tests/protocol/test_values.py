import array

import pytest

from pyrun.protocol.errors import UsageError
from pyrun.protocol.values import pack, unpack


@pytest.mark.parametrize(
    "value", [None, {1: "number key"}, {(1, (2, 3)): [{"a": b"\xff"}]}, "\udcff", (1 << 64) - 1]
)
def test_a_value_comes_back_as_it_was(value):
    assert unpack(pack(value)) == value


def test_tuples_and_arrays_come_back_as_lists():
    assert unpack(pack([(1, 2), array.array("i", [3])])) == [[1, 2], [3]]


@pytest.mark.parametrize(("value", "cause"), [([1, {2}], "a set"), (1 << 64, "64 bits")])
def test_what_cannot_travel_is_named_and_spoils_no_later_value(value, cause):
    with pytest.raises(UsageError, match=cause):
        pack(value)
    assert unpack(pack("next")) == "next"
