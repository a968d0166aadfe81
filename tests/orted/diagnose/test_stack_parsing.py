"""Taking faulthandler's dump out of a rank's stderr, and merging what the tools find."""

from pyrun.orted.diagnose.stacks.parsing import from_faulthandler, from_gdb, from_py_spy
from pyrun.protocol.stacks import Frame, StackGroup, Stacks, merge_stacks

TRACEBACK = b'Traceback (most recent call last):\n  File "old.py", line 9, in f\nKeyError\n'
DUMP = b"""\
Thread 0x00007f01 (most recent call first):
  File "a.py", line 2 in helper
  File "/usr/lib/python3.12/threading.py", line 1030 in _bootstrap

Current thread 0x00007f02 [python] (most recent call first):
  File "caf\\xe9.py", line 5 in step
  File "a.py", line 7 in <module>
  File "<frozen runpy>", line 88 in _run_code
"""


def test_a_dump_is_told_apart_from_the_ranks_own_words():
    threads, rest = from_faulthandler(TRACEBACK + b"50%\r" + DUMP + TRACEBACK)
    assert rest == TRACEBACK + b"50%\r" + TRACEBACK
    assert threads == [
        [Frame("<module>", "a.py", 7), Frame("step", "café.py", 5)],
        [Frame("helper", "a.py", 2)],
    ]


def test_output_that_is_no_stack_gives_none():
    assert from_faulthandler(TRACEBACK) == ([], TRACEBACK)
    assert from_py_spy("Error", 1) == from_py_spy("{}", 1) == from_gdb("No stack.") == []


def test_ranks_on_one_line_are_one_group_whichever_tool_saw_them():
    def node(rank, state, tool, function, line):
        frames = [Frame(function, "a.py", line)]
        return Stacks(1, 3, [StackGroup([rank], [f"n{rank}"], 9, "python", [state], tool, frames)])

    pieces = [
        node(2, "sleeping", "faulthandler", "step", 5),
        node(0, "running", "py-spy", "Solver.step", 6),
        node(1, "running", "py-spy", "Solver.step", 5),
    ]
    crowd, odd = merge_stacks(1, 3, pieces).groups
    assert (crowd.ranks, crowd.hosts, odd.ranks) == ([1, 2], ["n1", "n2"], [0])
    assert crowd.states == ["running", "sleeping"]
