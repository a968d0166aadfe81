"""Collating loses no line, and keeps each rank's lines in order."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.launcher.display.collation import collate

TEXTS = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\n", b"\n"]), min_size=1).map(b"".join)


@settings(deadline=None)
@given(st.dictionaries(st.integers(0, 5), TEXTS, min_size=1))
def test_each_ranks_text_can_be_read_back(texts):
    blocks = list(collate(texts))
    assert {
        rank: b"".join(text for ranks, text in blocks if rank in ranks) for rank in texts
    } == texts


def test_shared_lines_around_differing_ones_are_shown_once():
    texts = {0: b"hello\nmesh read\nbye\n", 1: b"hello\nbye\n", 2: b"hello\nwarning\nagain\nbye\n"}
    assert list(collate(texts)) == [
        ([0, 1, 2], b"hello\n"),
        ([0], b"mesh read\n"),
        ([2], b"warning\nagain\n"),
        ([0, 1, 2], b"bye\n"),
    ]
