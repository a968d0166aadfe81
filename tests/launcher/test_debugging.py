"""The parts of the debuggers' client that have no I/O."""

import pytest

from pyrun.launcher.debugging.answers import fold
from pyrun.launcher.debugging.line_editor import END, INTERRUPT, LineEditor

KEYS = "prnt é\x1b[D\x1bOD\x02\x02i\x05x\x7f\rjunk\x17\x1b[A\x01\x1b[3~\rjunk\x03\x04".encode()


@pytest.mark.parametrize("cut", range(len(KEYS)))
def test_keys_may_be_split_anywhere(cut):
    editor = LineEditor()
    lines = editor.feed(KEYS[:cut]) + editor.feed(KEYS[cut:])
    assert lines == ["print é", "rint é", INTERRUPT, END]


def test_values_are_folded_only_if_they_are_equal():
    answers = {0: "$1 = 0x7ffd00000010\n", 1: "$2 = 0x7ffd00000010\n", 2: "$1 = 0x7ffd00000020\n"}
    assert fold(answers) == "[0-1] $ = 0x7ffd00000010\n[2] $1 = 0x7ffd00000020\n"


def test_ranks_in_one_mpi_call_have_one_backtrace():
    polls = "#0  0x00007f1e25c9e98f in poll (...) from /lib/libc.so.6\n"
    outer = "#{}  0x00007f1e25c9e{:03x} in PMPI_Recv () from libmpi.so\n#{}  main () at a.c:9\n"
    answers = {0: polls + outer.format(1, 0, 2), 1: outer.format(0, 1, 1)}
    assert fold(answers) == "[0-1]\n  #.. PMPI_Recv () from libmpi.so\n  #.. main () at a.c:9\n"
    assert "poll" in fold({0: answers[0]})
