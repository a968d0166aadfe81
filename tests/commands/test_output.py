"""What ranks write reaches our stdout and stderr whole, promptly and unchanged."""

import fcntl
import os
import random
import re
import signal
import subprocess
import sys
import termios
from collections import defaultdict

import pytest

from support import processes
from support.needs import need_program
from support.programs import REPORT, python, shell
from support.ways import every_way, every_way_of_python, ways


def lines_by_rank(text):
    found = defaultdict(list)
    for line in text.splitlines():
        rank, _, rest = line.partition(" ")
        found[rank].append(rest)
    return found


@every_way
def test_sixteen_ranks_writing_flat_out_lose_tear_and_reorder_nothing(pyrun):
    # Into a pipe, seq writes blocks that end in the middle of a line.
    result = pyrun.ok("-np", 16, shell('seq -f "$PYRUN_RANK %g" 20000'))
    expected = [str(number) for number in range(1, 20001)]
    assert lines_by_rank(result.stdout) == {str(rank): expected for rank in range(16)}


@every_way_of_python
def test_lines_of_100_kb_stay_whole(pyrun):
    result = pyrun.ok("-np", 4, python("for i in range(20): print(rank, i, str(rank) * 100_000)"))
    assert lines_by_rank(result.stdout) == {
        str(rank): [f"{i} {str(rank) * 100_000}" for i in range(20)] for rank in range(4)
    }


@every_way
def test_binary_output_passes_unchanged(pyrun, tmp_path):
    data = b"\xff\xfe\r\n\0" + random.Random(1).randbytes(1 << 20) + b"\x80" * (3 << 20)
    (tmp_path / "data").write_bytes(data)
    result = pyrun.ok("-np", 1, shell("cat data; cat data >&2"))
    assert (result.stdout_bytes == data, result.stderr_bytes == data) == (True, True)


@every_way_of_python
def test_the_streams_never_mix_and_a_clean_run_adds_nothing(pyrun):
    result = pyrun.ok("-np", 3, python("print('out'); print('err', file=sys.stderr)"))
    assert (result.stdout, result.stderr) == ("out\n" * 3, "err\n" * 3)


def test_lines_stay_whole_when_both_streams_go_to_one_pipe(pyrun):
    program = shell('seq -f "o$PYRUN_RANK %g" 20000 & seq -f "e$PYRUN_RANK %g" 20000 >&2; wait')
    result = pyrun.ok("-np", 2, program, stderr=subprocess.STDOUT)
    expected = [str(number) for number in range(1, 20001)]
    assert lines_by_rank(result.stdout) == dict.fromkeys(["o0", "o1", "e0", "e1"], expected)


@every_way
def test_a_last_line_without_a_newline_is_kept_as_it_is(pyrun):
    assert pyrun.ok("-np", 1, "printf", r"one\ntwo").stdout == "one\ntwo"


@every_way_of_python
def test_output_just_before_a_crash_is_kept(pyrun):
    program = python("""
        os.write(1, b"line\\n" * 10000 + b"last words")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert pyrun("-np", 1, program).expect(137).stdout == "line\n" * 10000 + "last words"


@every_way_of_python
def test_a_prompt_shows_before_it_is_answered(pyrun):
    job = pyrun.start("-np", 1, python("print('Hello', input('Name? '))"), stdin=subprocess.PIPE)
    job.until_output(r"^Name\? $")
    job.write("Ada\n")
    assert job.finished().expect(0).stdout == "Name? Hello Ada\n"


@every_way
def test_a_progress_bar_that_never_pauses_shows(pyrun):
    program = python("""
        while True:
            os.write(2, b"\\rworking")
            time.sleep(0.02)
    """)
    pyrun.start("-np", 1, program).until_output("\rworking", stream="stderr")


@every_way_of_python
def test_on_a_terminal_a_line_that_python_did_not_flush_shows(pyrun):
    job = pyrun.start("-np", 2, python("print('unflushed'); wait()"), terminal=(24, 80))
    job.until_output("unflushed\r\n", 2)


def test_on_a_terminal_a_line_that_c_did_not_flush_shows(pyrun):
    source = '#include <stdio.h>\n#include <unistd.h>\nint main() { puts("unflushed"); pause(); }'
    pyrun.run(need_program("gcc"), "-x", "c", "-", input=source).expect(0)
    pyrun.start("-np", 2, "./a.out", terminal=(24, 80)).until_output("^unflushed\r\n", 2)


def test_on_a_terminal_output_just_before_the_exit_is_kept(pyrun):
    result = pyrun.ok("-np", 4, "seq", 3000, terminal=(24, 80))
    assert result.lines == sorted([str(number) for number in range(1, 3001)] * 4)


BOTH_STREAMS = shell(r'printf "a\nb\n"; echo c >&2')


@ways("plain", "nodes")
def test_l_prefixes_lines_as_hydra_does(pyrun):
    result = pyrun.ok("-l", "-np", 2, BOTH_STREAMS)
    assert result.lines == ["[0] a", "[0] b", "[1] a", "[1] b"]
    assert sorted(result.stderr.splitlines()) == ["[0] c", "[1] c"]


def test_tag_output_prefixes_lines_as_open_mpi_does(pyrun):
    result = pyrun.ok("--tag-output", "-np", 2, BOTH_STREAMS)
    assert [line.replace(" ", "") for line in result.lines] == [
        f"[1,{rank}]<stdout>:{letter}" for rank in (0, 1) for letter in "ab"
    ]
    assert sorted(result.stderr.replace(" ", "").split()) == ["[1,0]<stderr>:c", "[1,1]<stderr>:c"]


def test_a_line_that_is_shown_in_pieces_gets_one_prefix(pyrun):
    job = pyrun.start("-l", "-np", 1, shell("printf one; read x; echo two"), stdin=subprocess.PIPE)
    job.until_output("one")
    job.write("\n")
    assert job.finished().stdout == "[0] onetwo\n"


def test_timestamp_output_puts_the_time_before_each_line(pyrun):
    lines = pyrun.ok("--timestamp-output", "-np", 2, BOTH_STREAMS).lines
    assert sorted(re.sub(r".*\d\d:\d\d:\d\d.*(?=.$)", "TIME ", line) for line in lines) == [
        f"TIME {letter}" for letter in "aabb"
    ]


@every_way
def test_output_dir_has_a_file_for_each_rank_and_stream(pyrun, tmp_path):
    program = shell('echo "out $PYRUN_RANK"; printf "err $PYRUN_RANK" >&2')
    pyrun.ok("--output-dir", "logs/run", "-np", 2, program)
    files = [path for path in (tmp_path / "logs/run").rglob("*") if path.is_file()]
    assert sorted(file.read_text() for file in files) == ["err 0", "err 1", "out 0\n", "out 1\n"]


def test_output_dir_may_have_more_files_than_we_can_hold_open(pyrun, tmp_path):
    pyrun.under("prlimit", "--nofile=32:").ok("--output-dir", "logs", "-np", 40, "echo", "hi")
    assert [file.read_text() for file in tmp_path.glob("logs/*.stdout")] == ["hi\n"] * 40


def is_full(pipe):
    held = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
    return held >= fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // 2


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    yield reader, writer
    os.close(reader)
    os.close(writer)


# Writes until its pipe has stayed full for a second, and says so in a file.
WRITE_UNTIL_HELD_BACK = python("""
    import select
    for number in signal.SIGUSR1, signal.SIGTERM:
        signal.signal(number, lambda number, _: open(f"signal {number} {rank}", "w").close())
    while select.select([], [1], [], 1)[1]:
        os.write(1, b"x" * 4095 + b"\\n")
    open(f"held {rank}", "w").close()
    wait()
""")


@every_way
def test_a_stalled_reader_slows_the_ranks_and_signals_still_work(pyrun, tmp_path, pipe):
    job = pyrun.start("--grace", 1, "-np", 4, WRITE_UNTIL_HELD_BACK, stdout=pipe[1])

    def all_ranks_wrote(name):
        assert sum(map(processes.memory, pyrun.survivors())) < 150e6
        return len(list(tmp_path.glob(f"{name} *"))) == 4

    job.until(lambda: is_full(pipe[0]) and all_ranks_wrote("held"), "the ranks to be held back")
    job.send_signal(signal.SIGUSR1)
    job.until(lambda: all_ranks_wrote(f"signal {signal.SIGUSR1}"), "SIGUSR1")
    job.send_signal(signal.SIGTERM)
    job.until(lambda: all_ranks_wrote(f"signal {signal.SIGTERM}"), "SIGTERM")
    job.finished().expect(143)


@every_way
def test_head_ends_the_job_quietly(pyrun):
    result = pyrun.run(shell(f"{pyrun.line('-np', 4, 'yes')} | head -1"))
    assert (result.stdout, result.stderr) == ("y\n", "")
    pyrun.until_nothing_is_left()


@pytest.mark.parametrize("program", [["echo", "little"], ["yes"]], ids=["echo", "yes"])
def test_a_write_error_is_reported_and_fails_the_run(pyrun, program):
    with open("/dev/full", "wb") as full:
        pyrun("-np", 2, program, stdout=full).expect(125, "No space left on device")


@pytest.mark.parametrize("flags", ["--help", "--dry-run", "--dry-run --json", "--check"])
def test_a_write_error_in_our_own_output_is_reported_too(pyrun, flags):
    with open("/dev/full", "wb") as full:
        pyrun(flags.split(), "true", stdout=full).expect(125, "No space left on device")


@pytest.mark.parametrize("blocking", [True, False])
def test_o_nonblock_on_our_stdio_is_left_as_found(pyrun, pipe, blocking):
    reader, writer = pipe
    os.set_blocking(reader, blocking)
    os.set_blocking(writer, blocking)
    with open(os.devnull, "wb") as null:
        os.set_blocking(null.fileno(), blocking)
        descriptors = reader, null.fileno(), writer
        program = shell(f"touch started; {REPORT}; exec sleep 600")
        job = pyrun.start("-np", 1, program, stdin=reader, stdout=null, stderr=writer)
        job.until((pyrun.cwd / "started").exists)
        assert list(map(os.get_blocking, descriptors)) == [blocking] * 3
        job.send_signal(signal.SIGTERM)
        job.finished()
        assert list(map(os.get_blocking, descriptors)) == [blocking] * 3


def test_nothing_is_lost_on_a_stdout_that_does_not_block(pyrun):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    job = pyrun.start("-np", 1, "seq", 500_000, stdout=writer)
    os.close(writer)
    job.until(lambda: is_full(reader), "a full pipe")
    with open(reader) as output:
        assert output.read().split() == [str(number) for number in range(1, 500_001)]
    job.finished().expect(0)


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_job_runs_with_our_own_stdio_closed(pyrun, tmp_path, closing):
    line = pyrun.line("-np", 2, shell("echo out; echo err >&2; touch ran$PYRUN_RANK"))
    pyrun.run(shell(f"{line} {closing}")).expect(0)
    assert sorted(os.listdir(tmp_path)) == ["ran0", "ran1"]


# Each rank begins a line, and ends it only once another's progress bar has been shown twice.
SLOW_LINES = shell(r"""
    if [ $PYRUN_RANK = 2 ]; then
        until [ -e began0 -a -e began1 ]; do sleep 0.02; done
        printf '\rone' >&2; until [ -e seen ]; do sleep 0.02; done; printf '\rtwo' >&2
    else
        printf solving...; touch began$PYRUN_RANK
    fi
    until [ -e go ]; do sleep 0.02; done
    [ $PYRUN_RANK = 2 ] || echo done
""")


@ways("plain", "nodes")
@pytest.mark.parametrize("stdin", [subprocess.DEVNULL, subprocess.PIPE], ids=["ended", "open"])
def test_a_slow_line_stays_whole_unless_it_may_be_a_prompt(pyrun, tmp_path, stdin):
    job = pyrun.start("--tag-output", "-np", 3, SLOW_LINES, stdin=stdin)
    job.until_output("one", stream="stderr")
    (tmp_path / "seen").touch()
    job.until_output("two", stream="stderr")
    assert job.stdout == ("[1,0]<stdout>:solving..." if stdin == subprocess.PIPE else "")
    (tmp_path / "go").touch()
    lines = job.finished().expect(0).lines
    assert "[1,1]<stdout>:solving...done" in lines
    assert stdin == subprocess.PIPE or "[1,0]<stdout>:solving...done" in lines
