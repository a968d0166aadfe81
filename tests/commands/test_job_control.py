"""pyrun as a job of an interactive shell, on a real terminal."""

import pytest

from support import processes
from support.programs import REPORT, shell
from support.ways import every_way

READER = shell(f'{REPORT}; read line; echo "rank $PYRUN_RANK read [$line]"')


@pytest.fixture
def bash(pyrun):
    env = {"PS1": "ready> ", "HISTFILE": "/dev/null", "TERM": "dumb"}
    session = pyrun.spawn("bash", "--norc", "--noediting", "-i", env=env, terminal=(24, 200))
    session.until_output("ready> ")
    return session


@every_way
def test_ctrl_z_stops_the_ranks_and_fg_continues_them(pyrun, bash):
    bash.write(pyrun.line("--stdin", "all", "-np", 2, READER) + "\n")
    pids = bash.until_ranks_report(2)
    for turn in 1, 2:
        bash.write("\x1a")
        bash.until_output("Stopped", turn)
        bash.until(lambda: {processes.state(pid) for pid in pids} == {"T"}, "stopped ranks")
        bash.write("fg\n")
        bash.until(lambda: {processes.state(pid) for pid in pids} == {"S"}, "running ranks")
    bash.write("more\n")
    bash.until_output(r"rank \d read \[more\]", 2)
    bash.until_output("ready> ", 4)
    bash.write("echo status $?\n")
    assert bash.until_output(r"status (\d+)") == ["0"]


def test_a_background_job_is_not_stopped_and_leaves_typing_to_the_shell(pyrun, bash):
    program = shell(f"{REPORT}; until [ -e go ]; do sleep 0.05; done")
    bash.write(pyrun.line("-np", 2, program) + " &\n")
    bash.until_ranks_report(2)
    bash.write("touch go; wait $!; echo status $?\n")
    assert bash.until_output(r"status (\d+)") == ["0"]
    assert "Stopped" not in bash.stdout


def test_a_job_that_is_brought_to_the_foreground_reads_the_terminal(pyrun, bash):
    bash.write(pyrun.line("-np", 1, READER) + " &\n")
    bash.until_ranks_report(1)
    bash.write("fg\nmore\n")
    bash.until_output(r"rank 0 read \[more\]")


def test_a_job_that_is_sent_to_the_background_runs_on(pyrun, bash):
    program = shell(f"{REPORT}; until [ -e go ]; do sleep 0.05; done")
    bash.write(pyrun.line("-np", 1, program) + "\n")
    bash.until_ranks_report(1)
    bash.write("\x1a")
    bash.until_output("Stopped")
    bash.write("bg; touch go; wait %1; echo status $?\n")
    assert bash.until_output(r"status (\d+)") == ["0"]


def test_ctrl_c_ends_a_shell_loop_around_pyrun(pyrun, bash):
    line = pyrun.line("-np", 1, shell(f"{REPORT}; exec sleep 600"))
    (pyrun.cwd / "loop").write_text(f"for i in 1 2; do {line}; done\n")
    bash.write("bash loop\n")
    bash.until_ranks_report(1)
    bash.write("\x03")
    bash.until_output("ready> ", 2)
    assert bash.stdout.count("rank 0 pid") == 1
