"""--wrap: a tool around chosen ranks."""

import json

import pytest

import pyrun as api
from support.crashes import SMOOTH, build, place_in
from support.needs import need_program
from support.programs import EXAMPLES, python, script, send_modes_output, shell
from support.universes import pretend
from support.ways import every_way

SHOW = shell('echo "$PYRUN_RANK ${W:-none} $1"', "{rank}")


@every_way
def test_only_the_chosen_ranks_are_wrapped_and_only_the_wrapper_is_filled_in(pyrun):
    result = pyrun.ok("-n", 4, "--wrap", "0,2-9:env 'W=<{rank} ${rank} {other}>'", SHOW)
    wrapped = [f"{rank} <{rank} ${{rank}} {{other}}> {{rank}}" for rank in (0, 2, 3)]
    assert result.lines == sorted([*wrapped, "1 none {rank}"])


def test_wrappers_nest_and_ranks_count_across_programs(pyrun):
    wraps = "--wrap", "env W={host}", "--wrap", """1:sh -c 'W=$W+ exec "$@"' sh"""
    result = pyrun.ok(pretend("a,b"), wraps, "-n", 1, SHOW, ":", "-n", 1, SHOW)
    assert result.lines == ["0 a {rank}", "1 b+ {rank}"]


def test_a_script_keeps_its_interpreter_and_its_traceback(pyrun, tmp_path):
    (tmp_path / "train.py").write_text("import os, sys\nraise KeyError(os.environ['W'], sys.argv)")
    result = pyrun("-n", 1, "--wrap", "env W=w", "train.py", "x")
    result.expect(1, "uncaught exception", "KeyError: ('w', ['train.py', 'x'])")


def test_a_program_in_the_directory_is_still_found(pyrun, tmp_path):
    script(tmp_path / "solver", "echo ran")
    assert pyrun.ok("-n", 1, "--wrap", "nice", "solver").stdout == "ran\n"


def test_each_attempt_is_wrapped_though_restarts_preload(pyrun, tmp_path):
    (tmp_path / "train.py").write_text("import numpy, os\nprint(os.environ['W'])\nexit(1)")
    result = pyrun("-n", 1, "--max-restarts", 1, "--wrap", "env W={attempt}", "train.py")
    assert result.expect(1).stdout == "0\n1\n"


def test_a_sweeps_columns_are_filled_in_but_rank_stays_the_ranks(pyrun, tmp_path):
    (tmp_path / "cases.csv").write_text("rank,name\n16,{host}\n")
    program = shell('echo "$W $1" >seen', "{rank}")
    pyrun.ok("--sweep", "cases.csv", "-n", 1, "--wrap", "env W={rank},{name}", program)
    assert (tmp_path / "seen").read_text() == "0,{host} 16\n"


def test_a_dry_run_names_the_wrapper(pyrun):
    result = pyrun("-n", 2, "--dry-run", "--json", "--wrap", "1:no-such-tool -x", "true")
    assert json.loads(result.expect(0, "Around rank 1: no-such-tool -x").stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "facts"),
    [
        (["1:no-such-tool"], 127, ["no-such-tool, the command of --wrap: not found", "start on b"]),
        (["A=1 perf"], 127, ["env A=1"]),
        (["2:nice"], 125, ["rank 2", "last is rank 1"]),
        (["3-1:nice"], 125, ["list of ranks"]),
        ([":nice"], 125, ["list of ranks"]),
        (["0:"], 125, ["names no command"]),
        (["nice 'a"], 125, ["quote"]),
        (["strace 2> log"], 125, ["without a shell"]),
        (["nice", "--preload", "json"], 125, ["--preload"]),
    ],
)
def test_a_wrong_wrapper_is_refused(pyrun, words, status, facts):
    pyrun(pretend("a,b"), "-n", 2, "--wrap", words, python("wait()")).expect(status, *facts)


def test_a_rank_that_the_job_lacks_is_refused_when_the_size_is_known(pyrun):
    pyrun(pretend("a,b"), "--wrap", "2:nice", "true").expect(125, "last is rank 1")


def test_a_wrapper_does_not_hide_open_mpi(pyrun, openmpi):
    program = openmpi.compile(EXAMPLES / "send_modes.c")
    wrap = """sh -c '[ -t 1 ] && "$@"' sh"""
    assert pyrun.ok("-n", 2, "--wrap", wrap, program).stdout == send_modes_output(2)


@pytest.mark.slow
def test_valgrind_logs_by_rank_and_its_stack_is_read(pyrun, tmp_path):
    need_program("valgrind")
    program = build(tmp_path, "-g"), "null", 1
    pyrun("-n", 2, "--wrap", "1:valgrind --log-file=log.{rank}", program).expect(139)
    assert [each.name for each in tmp_path.glob("log.*")] == ["log.1"]
    assert "Invalid write of size 8" in (tmp_path / "log.1").read_text()
    pyrun("-n", 2, "--report", "report", "--wrap", "1:valgrind", program).expect(139)
    assert place_in(tmp_path) == SMOOTH


def test_the_python_api_wraps():
    result = api.run(SHOW, np=2, wrap="1:env W={rank}", capture_output=True, oversubscribe=True)
    assert [each.stdout for each in result.ranks] == [b"0 none {rank}\n", b"1 1 {rank}\n"]
