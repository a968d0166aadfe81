import array
import collections
import enum
import signal
import time

import numpy as np
import pandas as pd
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


class Colour(enum.StrEnum):
    RED = "red"


class Metres(float):
    def __init__(self, _):
        self.unit = "m"


class Slotted(list):
    __slots__ = ("unit",)

    def __init__(self):
        self.unit = "m"


class Settings(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class WithUnit(np.ndarray):
    pass


class Table:
    def tolist(self):
        return []


def boxed(value):
    box = np.empty((), object)
    box[()] = value
    return box


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array([0.5], np.float16), [0.5]),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.array([None, (1, np.int8(2))], object), [None, [1, 2]]),
        (boxed(np.arange(2)), [0, 1]),
        ({np.str_("a"): np.float64(1.5), np.uint64(1 << 63): np.True_}, {"a": 1.5, 1 << 63: True}),
        (collections.namedtuple("Point", "x y")(1, 2), [1, 2]),
        (collections.OrderedDict(a=1), {"a": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.Counter("aa"), {"a": 2}),
        (Settings(a=1), {"a": 1}),
        ([signal.SIGKILL, Colour.RED, bytearray(b"a")], [9, "red", b"a"]),
    ],
)
def test_what_loses_nothing_arrives_as_a_plain_value(value, plain):
    assert repr(unpack(pack(value))) == repr(plain)


@pytest.mark.parametrize(
    ("value", "cause", "remedy"),
    [
        (pd.Series([1], index=["a"]), "labels and types of a pandas Series", "to_numpy"),
        (pd.DataFrame({"a": [1]}), "pandas DataFrame", "to_numpy"),
        (pd.Index([1], name="a"), "pandas Index", "to_numpy"),
        (pd.Categorical(["a"], ["a", "b"]), "pandas Categorical", "to_numpy"),
        (pd.Timestamp(0), "pandas.Timestamp", "pickle"),
        (np.array([1], "datetime64[ns]"), "unit of time", "astype"),
        (np.datetime64("NaT", "s"), "unit of time", "astype"),
        (np.timedelta64(1, "ns"), "unit of time", "astype"),
        (np.array([np.timedelta64(1, "ns"), None], object), "unit of time", "astype"),
        (boxed(np.timedelta64(1, "ns")), "unit of time", "astype"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask", ".data"),
        (np.ma.masked, "mask", ".data"),
        (np.zeros(1, [("x", int)]), "field names", "dict"),
        (np.zeros(1, [("x", int)])[0], "field names", "dict"),
        (np.ones(1, np.longdouble), "precision", "astype"),
        (np.ones(1, complex), "complex", ".imag"),
        (np.ones(1).view(WithUnit), "WithUnit adds", "unit"),
        (Metres(1), "attributes of this Metres", "float(value)"),
        (Slotted(), "attributes of this Slotted", "list(value)"),
        (time.gmtime(0), "attributes of this struct_time", "tuple(value)"),
        (Table(), "Table", "pickle"),
    ],
)
def test_what_would_lose_information_is_refused_at_any_depth(value, cause, remedy):
    for whole in value, {"key": [(value,)]}:
        with pytest.raises(UsageError, match=cause) as caught:
            pack(whole)
        assert remedy in caught.value.remedy
