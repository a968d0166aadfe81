"""Each attempt of a job gets the whole input, or the restart is refused."""

import hashlib
import json
import random
import signal
import subprocess

import pytest

import pyrun as api
from support import processes
from support.programs import python, shell
from support.ways import every_way, ways

DATA = random.Random(3).randbytes(3_000_000)
ONCE_MORE = "--max-restarts", 1, "-np", 1


def fails_after(count):
    """All attempts but the last read so many bytes, and fail. The last sums up its input."""
    return shell(f"""
        [ $PYRUN_RESTART_COUNT = $(cat last 2>/dev/null || echo 1) ] && exec sha1sum
        head -c {count} >/dev/null; exit 3
    """)


def digest(data):
    return f"{hashlib.sha1(data).hexdigest()}  -"


@every_way
@pytest.mark.parametrize("count", [0, 1_000_000, 9_000_000])
def test_a_pipe_is_given_again(pyrun, count):
    assert pyrun.ok(ONCE_MORE, fails_after(count), input=DATA).lines == [digest(DATA)]


@pytest.mark.parametrize("offset", [0, 12345, len(DATA)])
def test_a_file_is_given_again_from_where_it_stood_and_needs_no_copy(pyrun, tmp_path, offset):
    (tmp_path / "input").write_bytes(DATA)
    with open(tmp_path / "input", "rb", buffering=0) as file:
        file.seek(offset)
        limited = pyrun.under("prlimit", "--fsize=100000")
        result = limited.ok(ONCE_MORE, fails_after(1_000_000), stdin=file)
    assert result.lines == [digest(DATA[offset:])]


def test_attempts_may_get_further_or_less_far_than_those_before(pyrun, tmp_path):
    (tmp_path / "last").write_text("4")
    program = fails_after("$((PYRUN_RESTART_COUNT % 2 * 2000000 + 5))")
    assert pyrun.ok("--max-restarts", 4, "-np", 1, program, input=DATA).lines == [digest(DATA)]


@ways("plain", "nodes")
def test_all_ranks_get_it_again(pyrun):
    result = pyrun.ok("--max-restarts", 1, "--stdin", "all", "-np", 3, fails_after(9), input=DATA)
    assert result.lines == [digest(DATA)] * 3


@pytest.mark.parametrize("options", [{"stdin": subprocess.PIPE}, {"terminal": (24, 80)}], ids=str)
def test_a_pipe_or_terminal_that_is_silent_for_now_holds_nothing_back(pyrun, options):
    program = shell("""
        read word; echo "$PYRUN_RESTART_COUNT got $word"
        [ $PYRUN_RESTART_COUNT = 2 ] || exit 3
        read word; echo "then $word"
    """)
    job = pyrun.start("--max-restarts", 2, "-np", 1, program, **options)
    job.write("one\n")
    job.until_output("2 got one")
    job.write("two\n")
    assert "then two" in job.finished().expect(0).lines


def test_ctrl_d_ends_the_input_of_later_attempts_too(pyrun):
    job = pyrun.start(ONCE_MORE, fails_after(100), terminal=(24, 80))
    job.write("typed\n\x04")
    assert digest(b"typed\n") in job.finished().expect(0).lines


@pytest.mark.slow
def test_a_large_input_is_not_held_in_memory_and_a_kill_leaves_no_copy(pyrun):
    program = shell("wc -c; [ $PYRUN_RESTART_COUNT = 1 ] && exec sleep 600")
    zeros = subprocess.Popen(["head", "-c", "200000000", "/dev/zero"], stdout=subprocess.PIPE)
    with zeros:
        job = pyrun.start(ONCE_MORE, program, stdin=zeros.stdout)
        job.until_output("^200000000$", 2)
    assert processes.memory(job.pid) < 60e6
    job.send_signal(signal.SIGKILL)
    pyrun.until_nothing_is_left()


def test_without_room_for_a_copy_the_restart_is_refused(pyrun):
    limited = pyrun.under("prlimit", "--fsize=100000")
    result = limited(ONCE_MORE, "--report", "out.json", fails_after(1_000_000), input=DATA)
    result.expect(125, "status 3", "cannot restart with its whole input", pyrun.tmpdir, "< FILE")
    assert result.stdout == ""
    report = json.loads((pyrun.cwd / "out.json").read_text())
    assert [each["kind"] for each in report["failures"]] == ["refused"]


def test_without_room_for_a_copy_the_first_attempt_still_gets_everything(pyrun):
    result = pyrun.under("prlimit", "--fsize=100000").ok(ONCE_MORE, "sha1sum", input=DATA)
    assert (result.lines, result.stderr) == ([digest(DATA)], "")


def test_a_restart_is_refused_if_the_file_has_changed(pyrun, tmp_path):
    (tmp_path / "input").write_text("the input\n")
    with open(tmp_path / "input") as file:
        result = pyrun(ONCE_MORE, shell("cat; echo other > input; exit 3"), stdin=file)
    assert result.expect(125, "the file on stdin has changed").stdout == "the input\n"


def test_a_job_without_restarts_loads_none_of_this(pyrun):
    def imports(*flags):
        return pyrun.ok(flags, "-np", 1, "cat", input="a", env={"PYTHONPROFILEIMPORTTIME": 1})

    assert "launcher.session.replay" in imports("--max-restarts", 1).stderr
    assert "launcher.session.replay" not in imports().stderr


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_the_python_api_gives_its_input_again(kind):
    program = python("""
        import hashlib
        assert os.environ["PYRUN_RESTART_COUNT"] == "1" or not sys.stdin.buffer.read(1_000_000)
        say(hashlib.sha1(sys.stdin.buffer.read()).hexdigest(), " -")
    """)
    result = api.run(program, np=1, max_restarts=1, input=kind(DATA), capture_output=True)
    assert (result.restarts, result.stdout.decode()) == (1, f"{digest(DATA)}\n")
