"""What ranks write in the folder of --ship is kept; the shipped files are not."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from support.programs import shell
from support.universes import pretend, resident

ELSEWHERE = "--wdir", "/no/such/folder", "--ship", "in.dat"


@pytest.fixture(autouse=True)
def shipped(tmp_path):
    (tmp_path / "in.dat").write_text("input\n")


def kept(result):
    folders = re.findall(r"kept in (\S+)", result.stderr)
    return sorted(
        (str(path.relative_to(folder)), path.read_text())
        for folder in folders
        for path in Path(folder).rglob("*")
        if path.is_file()
    )


@pytest.mark.parametrize("status", [0, 3])
def test_results_are_kept_and_their_place_is_named(pyrun, status):
    program = shell(f"mkdir out; cp in.dat out/$PYRUN_NODE; exit {status}")
    flags = "--launcher", "local", "-H", "a:1,b:1", "--keep-going", "--report", "report.json"
    result = pyrun(flags, ELSEWHERE, program).expect(status, "On a:", "On b:")
    assert kept(result) == [("out/a", "input\n"), ("out/b", "input\n")]
    notes = json.loads((pyrun.cwd / "report.json").read_text())["notes"]
    assert sorted(note["hosts"] for note in notes) == [["a"], ["b"]]


def test_a_node_that_starts_late_does_not_get_the_folder_of_one_that_has_ended(pyrun):
    with resident(pyrun, pretend("a:1,b:1")) as universe:
        late = universe.nodes()["b"]["pid"]
        os.kill(late, signal.SIGSTOP)
        try:
            job = universe.pyrun.start(ELSEWHERE, "-n", 2, "pwd")
            job.until_output("pyrun-ship.*\n")
            job.until(lambda: not os.path.exists(job.stdout.strip()))
        finally:
            os.kill(late, signal.SIGCONT)
        assert len(set(job.finished().expect(0).lines)) == 2


def test_a_shipped_file_that_a_rank_has_changed_is_a_result(pyrun):
    result = pyrun.ok(ELSEWHERE, "-np", 1, shell("echo INPUT >in.dat"))
    assert kept(result) == [("in.dat", "INPUT\n")]


def test_a_job_that_writes_nothing_leaves_nothing(pyrun, tmp_path):
    (tmp_path / "module.py").touch()
    line = "--ship", "module.py", "-np", 1, sys.executable, "-c", "import module"
    assert pyrun.ok(ELSEWHERE, line).stderr == ""
    pyrun.until_nothing_is_left()


def test_results_outlast_a_pyrun_that_is_killed(pyrun):
    job = pyrun.start(ELSEWHERE, "-np", 1, shell("echo 42 >result; echo up; exec sleep 600"))
    job.until_output("up")
    job.process.kill()
    pyrun.until_no_survivors()
    assert [path.name for path in pyrun.tmpdir.glob("*/*")] == ["result"]


def test_each_attempt_finds_what_the_last_one_wrote_on_its_node(pyrun):
    program = shell("""
        echo $PYRUN_NODE$PYRUN_RESTART_COUNT | tee -a checkpoint >>in.dat
        stat -c %a .; chmod 755 .
        [ $PYRUN_RESTART_COUNT = 2 ]
    """)
    flags = "--launcher", "local", "-H", "a:1,b:1", "--keep-going", "--max-restarts", 2
    result = pyrun.ok(flags, ELSEWHERE, program)
    assert result.lines == ["700"] * 6
    assert sorted(set(kept(result))) == [
        ("checkpoint", "a0\na1\na2\n"),
        ("checkpoint", "b0\nb1\nb2\n"),
        ("in.dat", "input\na0\na1\na2\n"),
        ("in.dat", "input\nb0\nb1\nb2\n"),
    ]


def test_another_run_has_another_folder(pyrun):
    program = shell("echo $PYRUN_RESTART_COUNT >>checkpoint; [ $PYRUN_RESTART_COUNT = 1 ]")
    for _ in range(2):
        result = pyrun.ok("--max-restarts", 1, ELSEWHERE, "-np", 1, program)
        assert set(kept(result)) == {("checkpoint", "0\n1\n")}


@pytest.mark.parametrize("impostor", ['ln -s "$1" $PWD', 'mv "$1" $PWD; chown 12345 $PWD'])
def test_an_attempt_passes_over_a_folder_that_is_not_the_users(pyrun, tmp_path, impostor):
    if "chown" in impostor and os.geteuid():
        pytest.skip("Only root can give a folder away.")
    swap = f"rm -r $PWD; {impostor}; exit 1"
    text = f"echo $PWD; if [ $PYRUN_RESTART_COUNT = 0 ]; then {swap}; fi; touch result"
    (tmp_path / "other").mkdir()
    (tmp_path / "other/theirs").touch()
    program = shell(text, tmp_path / "other")
    first, second = pyrun.ok("--max-restarts", 1, ELSEWHERE, "-np", 1, program).stdout.split()
    assert (os.listdir(first), os.listdir(second)) == (["theirs"], ["result"])
