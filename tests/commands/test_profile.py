"""--profile-to: py-spy on every Python process of every rank, into one file for speedscope."""

import json
import os
import signal

import pytest

from pyrun.launcher.display.hot_lines import line_of
from support.imbalance import speedscope
from support.needs import need
from support.programs import python, script, shell
from support.runner import BIN
from support.universes import pretend

# Each waits for its py-spy, which may be slow to start on a busy machine.
PROGRAM = """\
import multiprocessing, os, sys, threading, time

def read_input():
    time.sleep(2.5)

def decode():
    end = time.monotonic() + 2.5
    while time.monotonic() < end: time.sleep(0.01)

if __name__ == "__main__":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    if os.environ["PYRUN_RANK"] == "1":
        read_input()
    else:
        worker = multiprocessing.get_context("fork").Process(target=decode)
        worker.start()
        worker.join()
"""


@pytest.fixture(autouse=True)
def py_spy():
    need((BIN / "py-spy").exists(), "py-spy is not installed")


def test_wrapped_ranks_and_their_workers_are_in_one_file_that_replaces_none(pyrun, tmp_path):
    program = tmp_path / "odd; (name).py"
    program.write_text(PROGRAM)
    for name in "p.json", "p.1.json":
        (tmp_path / name).write_text(name)
    wrapped = shell('"$@"; true', BIN / "python", "-Wignore", program)
    done = pyrun.ok("--profile-to", "p.json", "--label", pretend("a,b"), "-n", 2, wrapped)
    done.expect(0, "hottest lines of 2 ranks", "odd; (name).py:4 in read_input", "time.sleep(2.5)")
    done.expect(0, "Uneven: rank", "in decode", "The earlier file is now p.2.json")
    assert done.stdout == "" and "threading.py" not in done.stderr

    profiles = speedscope(tmp_path / "p.json")
    assert profiles["rank 1 on b"]["read_input"] > 1 and "read_input" not in profiles["rank 0 on a"]
    assert profiles["rank 0 on a: other threads and processes"]["decode"] > 1
    assert profiles["all ranks"].keys() >= {"read_input", "<module>"}
    assert [(tmp_path / f"p.{n}.json").read_text() for n in (1, 2)] == ["p.1.json", "p.json"]


def test_a_job_that_is_ended_keeps_its_profile(pyrun, tmp_path):
    job = pyrun.start("--profile-to", "p.json", "-n", 1, python("time.sleep(2); report(); wait()"))
    job.until_ranks_report(1)
    assert "wait" in pyrun.pyorted("stack", "-u", job.pid).expect(0).stdout  # It can still attach.
    job.send_signal(signal.SIGTERM)
    job.finished().expect(143, "The profile is in p.json")
    (profile,) = speedscope(tmp_path / "p.json").values()
    assert profile["<module>"] > 1


def test_without_samples_it_says_why_and_leaves_the_old_file(pyrun, tmp_path):
    (tmp_path / "p.json").write_text("{}")
    profiled = pyrun.using("--profile-to", "p.json", "-n", 1)
    profiled.ok("sleep", 0.3).expect(0, "p.json was not written", "--summary")
    assert "p.json" not in profiled("./missing").expect(127).stderr
    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin/py-spy", "echo 'Permission Denied: Try running again' >&2; exit 1")
    refused = profiled.ok(python("time.sleep(2)"), env={"PATH": tmp_path / "bin"})
    refused.expect(0, "py-spy may not read the ranks", "ptrace_scope")
    assert json.loads((tmp_path / "p.json").read_text()) == {}
    assert sorted(os.listdir(tmp_path)) == ["bin", "p.json"]


@pytest.mark.parametrize("path", ["missing/p.json", ".", "", "/dev/stdout"])
def test_a_path_that_cannot_be_written_is_refused_before_the_run(pyrun, tmp_path, path):
    pyrun("--profile-to", path, "-n", 1, "touch", "ran").expect(125, "--profile-to")
    assert not (tmp_path / "ran").exists()


def test_a_generator_and_the_function_around_it_are_one_hot_line():
    outer, inner = ("total", "/work/m.py", 7), ("<genexpr>", "/work/m.py", 7)
    main = ("<module>", "/work/m.py", 9)
    assert line_of((main, outer, inner)) == line_of((main, outer)) == outer
