"""Our stdin goes to the rank that is to have it, exactly, and never gets in the way."""

import hashlib
import os
import random
import subprocess

import pytest

from support.programs import python, shell
from support.ways import every_way, every_way_of_python, ways

ECHO = shell('echo "$PYRUN_RANK:$(cat)"')


@every_way_of_python
def test_50_mb_reach_rank_0_exactly_and_the_others_get_eof(pyrun):
    data = random.Random(2).randbytes(50_000_000)
    program = python("""
        import hashlib
        say(rank, hashlib.file_digest(sys.stdin.buffer, "sha1").hexdigest())
    """)
    assert pyrun.ok("-np", 2, program, input=data).lines == [
        f"0 {hashlib.sha1(data).hexdigest()}",
        f"1 {hashlib.sha1(b'').hexdigest()}",
    ]


@ways("plain", "nodes")
@pytest.mark.parametrize(
    ("choice", "lines"),
    [("1", ["0:", "1:hi", "2:"]), ("all", ["0:hi", "1:hi", "2:hi"]), ("none", ["0:", "1:", "2:"])],
)
def test_the_stdin_flag_chooses_who_reads(pyrun, choice, lines):
    assert pyrun.ok("--stdin", choice, "-np", 3, ECHO, input="hi\n").lines == lines


def test_stdin_none_leaves_the_input_of_a_loop_alone(pyrun):
    line = pyrun.line("--stdin", "none", "-np", 1, "echo")
    result = pyrun.run(shell(f'while read word; do {line} "$word"; done'), input="a\nb\n")
    assert result.stdout == "a\nb\n"


def test_stdin_for_a_rank_that_does_not_exist_is_refused(pyrun):
    pyrun("--stdin", 7, "-np", 2, "true").expect(125, "7")


@every_way
def test_closed_stdin_is_an_empty_one(pyrun):
    assert pyrun.run(shell(f"{pyrun.line('-np', 2, ECHO)} <&-")).expect(0).lines == [
        "0:",
        "1:",
    ]


def test_a_stdin_that_stays_open_does_not_hold_us(pyrun):
    pyrun.ok("-np", 2, "true", stdin=subprocess.PIPE)


@every_way
def test_endless_input_that_nobody_reads_does_not_hold_us(pyrun):
    result = pyrun.run(shell(f"yes | {pyrun.line('-np', 2, 'head', '-n1')}")).expect(0)
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_a_stdin_that_does_not_block_is_waited_for(pyrun):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    job = pyrun.start("-np", 1, shell("echo ready; cat"), stdin=reader)
    os.close(reader)
    job.until_output("ready")
    with open(writer, "w") as pipe:
        pipe.write("late\n")
    assert job.finished().expect(0).stdout == "ready\nlate\n"


def test_typing_on_a_terminal_reaches_rank_0_and_ctrl_d_ends_it(pyrun):
    job = pyrun.start("-np", 2, ECHO, terminal=(24, 80))
    job.write("typed\n\x04")
    assert job.finished().expect(0).lines == ["0:typed", "1:", "typed"]


def test_input_that_is_cut_short_by_an_error_is_told_of(pyrun):
    with open("/proc/self/mem", "rb") as failing:  # Nothing is mapped at its start.
        pyrun("-np", 1, "cat", stdin=failing).expect(0, "Cannot read stdin: Input/output error")
