"""A place that can no longer be written ends the job, and costs the other places nothing."""

import json
import os
import signal

import pytest

from support import processes
from support.programs import python, shell
from support.ways import every_way

# It saves once the test has seen the reader go, and writes to stdout first.
SAVES = python("""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    report()
    while not (heard := signal.sigtimedwait({signal.SIGINT, signal.SIGTERM}, 0.001)):
        if "CHATTY" in os.environ:
            say("step")
    wait_for("save")
    say("saving")
    time.sleep(0.1)
    say("saved")
    os.write(2, f"rank {rank} heard {signal.Signals(heard.si_signo).name}\\n".encode())
""")


def signal_the_pipeline(pyrun, script, number):
    """As Ctrl-C and schedulers do. The shell stays, to tell pyrun's status."""
    job = pyrun.spawn("bash", "-c", f"trap : INT TERM; {script}; exit ${{PIPESTATUS[0]}}")
    job.until_ranks_report(2)
    os.killpg(job.pid, number)
    job.until(
        lambda: {"tee", "cat"}.isdisjoint(map(processes.name, pyrun.processes())), "no reader"
    )
    (pyrun.cwd / "save").touch()
    return job.finished()


@every_way
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_kills_the_reader_too_is_the_cause(pyrun, tmp_path, number):
    line = pyrun.line("-np", 2, "-x", "CHATTY=1", "--output-dir", "out", "--report", "r", SAVES)
    result = signal_the_pipeline(pyrun, f"{line} | cat", number)
    heard = (f"rank {rank} heard {number.name}" for rank in (0, 1))
    result.expect(128 + number, f"ended by {number.name}", *heard)
    for rank in 0, 1:
        assert (tmp_path / f"out/rank.{rank}.stdout").read_text().endswith("saving\nsaved\n")
    assert [each["kind"] for each in json.loads((tmp_path / "r").read_text())["failures"]] == [
        "interrupt"
    ]


@every_way
def test_pyrun_writes_on_in_place_of_a_tee_that_the_signal_has_killed(pyrun, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    script = f"{pyrun.line('-np', 2, SAVES)} 2>&1 | tee -a log 'a copy'"
    shown = signal_the_pipeline(pyrun, script, signal.SIGINT).expect(130).stdout
    assert shown.count("saved\n") == 2 and shown.endswith("ended by SIGINT.\n")
    assert (tmp_path / "log").read_text() == "earlier\n" + shown
    assert (tmp_path / "a copy").read_text() == shown


@pytest.mark.parametrize(
    "script",
    ["{} > >(tee log)", "exec > >(tee log); {}", "sh -c '\"$@\"; exit' - {} | tee log"],
    ids=["substitution", "the whole script", "wrapped"],
)
def test_the_tee_is_found_however_it_was_started(pyrun, tmp_path, script):
    script = script.format(pyrun.line("-np", 2, SAVES))
    signal_the_pipeline(pyrun, script, signal.SIGTERM)
    assert (tmp_path / "log").read_text().count("saved\n") == 2


def test_our_stderr_does_not_write_over_what_we_add_for_tee(pyrun, tmp_path):
    script = f"exec 3>&1 >all 2>&1; {pyrun.line('-np', 2, SAVES)} | tee /dev/fd/3"
    signal_the_pipeline(pyrun, script, signal.SIGINT).expect(130)
    both = (tmp_path / "all").read_text()
    assert (both.count(" pid "), both.count("saved\n"), both.count(" heard ")) == (2, 2, 2)


def test_a_file_that_tee_has_only_inherited_is_left_alone(pyrun, tmp_path):
    script = f"exec 7>lock; {pyrun.line('-np', 2, SAVES)} | tee log"
    signal_the_pipeline(pyrun, script, signal.SIGINT).expect(130)
    assert (tmp_path / "lock").read_text() == ""


def test_the_log_is_finished_though_the_reader_behind_tee_is_gone_too(pyrun, tmp_path):
    script = f"{pyrun.line('-np', 2, SAVES)} 2>&1 | tee log | cat"
    signal_the_pipeline(pyrun, script, signal.SIGINT).expect(130)
    assert (tmp_path / "log").read_text().count("saved\n") == 2


def test_head_behind_tee_still_ends_the_job(pyrun):
    result = pyrun.run(shell(f"{pyrun.line('-np', 2, 'yes')} | tee log | head -1"))
    assert (result.stdout, result.stderr) == ("y\n", "")


@pytest.mark.parametrize("flags", [[], ["--collate"]], ids=["plain", "collated"])
def test_stderr_and_the_files_outlast_a_full_stdout(pyrun, tmp_path, flags):
    (tmp_path / "save").touch()
    with open("/dev/full", "wb") as full:
        result = pyrun(flags, "-np", 1, "--output-dir", "out", SAVES, stdout=full)
    result.expect(125, "No space left on device", "rank 0 heard SIGTERM")
    assert (tmp_path / "out/rank.0.stdout").read_text().endswith("saved\n")


def test_the_screen_outlasts_a_full_output_folder(pyrun, tmp_path):
    (tmp_path / "save").touch()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/rank.0.stdout").symlink_to("/dev/full")
    result = pyrun("-np", 1, "--output-dir", "out", SAVES)
    result.expect(125, "out/rank.0.stdout: No space left on device", "rank 0 heard SIGTERM")
    assert result.stdout.endswith("saving\nsaved\n")
