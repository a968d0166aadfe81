"""A record's class gets a faster __init__ once many have been made. Nothing else may change."""

import pytest

from pyrun.protocol.record import Record


def test_records_are_made_alike_however_many_came_before():
    class Base(Record):
        job: int

    class Signal(Base):
        number: int = 15
        note: str = ""

    class Nothing(Record):
        pass

    for _ in range(300):
        assert Base(1)._values() == (1,) and Nothing() == Nothing()
    for _ in range(300):
        assert Signal(1, note="x")._values() == (1, 15, "x")
        assert Signal(job=1).replace(number=9) == Signal(1, 9, "") != Base(1)
        for args, named in ((), {}), ((1, 2, "", 4), {}), ((1,), {"other": 1}):
            with pytest.raises(TypeError):
                Signal(*args, **named)
