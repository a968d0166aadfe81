"""The command when it is short of processes, memory or disk."""

import json
import subprocess
import sys

import pytest

from pyrun.protocol.placement import MAX_RANKS
from support.programs import REPORT_AND_WAIT, shell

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


def peak_megabytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def test_collating_many_lines_that_differ_takes_little_memory(pyrun):
    program = shell("seq $PYRUN_RANK 2 700000; echo done; exec sleep 600")
    job = pyrun.start("-np", 2, "--collate", "--tag-output", program)
    job.until(lambda: job.so_far().stdout_bytes.count(b"\n") > 700_001, "all the lines")
    assert peak_megabytes(job.pid) < 100


@pytest.mark.parametrize("flag", ["--json", "--report-bindings"])
def test_the_largest_map_is_written_as_it_is_made(pyrun, flag):
    flags = "-np", MAX_RANKS, "-H", "node[1-4096]:4096", "--dry-run", flag
    argv = pyrun.argv(flags, "true")
    with subprocess.Popen(argv, env=pyrun.env, stdout=subprocess.PIPE) as command:
        assert b"node2" in command.stdout.read(1 << 20)
        assert peak_megabytes(command.pid) < 100
        command.kill()
