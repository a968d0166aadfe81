"""The command when it is short of processes, memory or disk."""

import json
import subprocess
import sys

import pytest

from support.programs import REPORT_AND_WAIT

# Root is exempt from `ulimit -u`, and other users' counts are unknown. So the refusals are made.
NO_FORK = "def fork(): raise BlockingIOError(11, os.strerror(11))\nos.fork = fork"
NO_THREAD = "import threading; threading.stack_size(1 << 60)"


@pytest.mark.parametrize("shortage", [NO_FORK, NO_THREAD], ids=["fork", "thread"])
@pytest.mark.parametrize("flags", [[], ["--output-dir", "out"]], ids=["plain", "files"])
def test_the_limit_on_processes_is_named(pyrun, shortage, flags):
    command = f"import os\n{shortage}\nfrom pyrun.launcher.entry import pyrun\npyrun()"
    result = pyrun.run(sys.executable, "-c", command, flags, "-np", 1, REPORT_AND_WAIT)
    assert "Traceback" not in result.expect(125, "Cannot start", "ulimit -u").stderr
    pyrun.until_nothing_is_left()


def test_a_disk_that_fills_is_the_cause_in_both_reports(pyrun, tmp_path):
    flags = "-np", 1, "--output-dir", "out", "--report", "r.json"
    small_files = pyrun.under("prlimit", "--fsize=100000")
    result = small_files(flags, "yes", stdout=subprocess.DEVNULL)
    assert "SIGTERM" not in result.expect(125, "out/rank.0.stdout", "File too large").stderr
    (cause,) = json.loads((tmp_path / "r.json").read_text())["failures"]
    assert (cause["kind"], cause["status"]) == ("output", 125)
    assert "out/rank.0.stdout" in cause["detail"]
