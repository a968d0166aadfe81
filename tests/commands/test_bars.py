"""The ranks' stderr as a terminal, and tqdm's bars on it."""

import os
import re

import pytest

from support.programs import python, script, shell
from support.terminals import SIZE, screen
from support.ways import every_way_of_python

WIDTH = python("say('width', os.isatty(2) and os.get_terminal_size(2).columns)")


@every_way_of_python
def test_stderr_is_a_terminal_of_our_size_if_ours_is_one(pyrun):
    job = pyrun.spawn(shell(pyrun.line("-np", 2, WIDTH) + " | cat"), terminal=(30, 111))
    assert job.finished().expect(0).stdout.count("width 111") == 2
    job = pyrun.spawn(shell(pyrun.line("-np", 2, WIDTH) + " 2>/dev/null"), terminal=(30, 111))
    assert job.finished().expect(0).lines == ["width False"] * 2


def test_a_prefix_takes_its_room_from_the_ranks_terminal(pyrun):
    job = pyrun.start("-np", 1, "--label", WIDTH, terminal=SIZE)
    assert job.finished().expect(0).lines == ["[0] width 74"]


@pytest.mark.slow
@pytest.mark.parametrize("position", ["None", "rank"])
def test_each_ranks_bar_stays_whole(pyrun, tmp_path, position):
    program = python(f"""
        from tqdm import tqdm
        for step in tqdm(range(10), desc=f"rank {{rank}}", position={position}, mininterval=0):
            if step == 3: say("a line from", rank)
            if step == 5: wait_for("go")
    """)
    job = pyrun.start("-np", 3, program, terminal=SIZE)

    def shown(percent):
        lines = screen(job.so_far().stdout_bytes)
        bar = rf"rank \d: +{percent}%\|.{{10,}}\| +\d+/10 \[.*\]"
        whole = [line[:6] for line in lines[3:] if re.fullmatch(bar, line) and len(line) > 70]
        said = sorted(lines[:3]) == [f"a line from {rank}" for rank in range(3)]
        return said and sorted(whole) == ["rank 0", "rank 1", "rank 2"] and lines

    assert len(job.until(lambda: shown(50), "three bars at 50%")) == 6
    (tmp_path / "go").touch()
    job.finished().expect(0)
    assert len(job.until(lambda: shown(100), "three full bars")) == 6


def test_bars_erase_no_line_that_reaches_the_terminal_through_a_pipe(pyrun, tmp_path):
    program = python("""
        os.write(2, b"\\rbar %d begun" % rank)
        wait_for("speak")
        if rank == 0: say("loss is 0.25")
        wait_for("go")
        os.write(2, b"\\rbar %d ended" % rank)
    """)
    job = pyrun.spawn(shell(pyrun.line("-np", 2, program) + " | tee log"), terminal=SIZE)
    job.until(lambda: screen(job.so_far().stdout_bytes) == ["bar 0 begun", "bar 1 begun"])
    (tmp_path / "speak").touch()
    job.until_output("loss is")
    (tmp_path / "go").touch()
    lines = screen(job.finished().expect(0).stdout_bytes)
    assert lines == ["loss is 0.25", "bar 0 ended", "bar 1 ended"]


def test_a_coloured_line_that_ends_in_a_carriage_return_is_shown(pyrun):
    text = "[ $PYRUN_RANK = 0 ] || printf '\\033[31mbad input\\r\\033[0m\\n' >&2"
    result = pyrun.start("-np", 2, shell(text), terminal=SIZE).finished().expect(0)
    assert screen(result.stdout_bytes) == ["bad input"]


def test_a_failure_is_reported_whole_from_a_terminal(pyrun):
    text = "[ $PYRUN_RANK = 0 ] && exit; printf '\\r50%%' >&2; seq 3000 >&2; exit 3"
    result = pyrun.start("-np", 2, shell(text), terminal=SIZE).finished().expect(3)
    lines = screen(result.stdout_bytes)
    assert lines[:3000] == ["50%1", *map(str, range(2, 3001))] and "  | 3000" in lines


def test_a_python_stack_is_still_taken_through_stderr(pyrun, tmp_path):
    program = python("say('up'); wait()")
    script(tmp_path / "py-spy", "exit 1")
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    job = pyrun.start("-np", 1, program, terminal=SIZE, env=path)
    job.until_output("up")
    assert '"faulthandler"' in pyrun.pyorted("stack", "-u", job.pid, "--json").stdout


@pytest.mark.parametrize(("flags", "width"), [((), False), (("--output-pty", "on"), 80)])
def test_a_stderr_that_goes_to_files_too_is_a_pipe_unless_asked(pyrun, flags, width):
    job = pyrun.start("-np", 1, "--output-dir", "logs", *flags, WIDTH, terminal=SIZE)
    assert job.finished().expect(0).lines == [f"width {width}"]
