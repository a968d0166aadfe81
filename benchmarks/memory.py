"""The head's peak memory, where a copy for each receiver or a window for each job would show."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyrun
from benchmarks.harness import AtMost
from benchmarks.resident import started

NODES = 32
RANKS = 64  # Which need about 12 GB between them: each gets 64 MiB, and unpacks it.
JOBS = 1000
ALLGATHER = "import pyrun; me = pyrun.init(); assert len(me.allgather(bytes(1 << 20))) == me.size"
STALLING_CLIENT = f"""
import os, signal, sys, pyrun
with pyrun.connect(sys.argv[1]) as universe:
    jobs = [universe.submit(["sh", "-c", sys.argv[2]], np=1) for _ in range({JOBS})]
    os.kill(os.getpid(), signal.SIGSTOP)
"""
PRINT_WHEN_TOLD = "until [ -e go ]; do sleep 0.1; done; yes $(printf %099d 0) | head -c 3000000"
SETTLED = 3  # Seconds in which the head's memory has not grown.


def run(bench):
    call(bench)
    allgather(bench)
    stalled_client(bench)


def peak_of_head(bench, name):
    """In megabytes."""
    command = [bench.pyorted, "status", name, "--json"]
    pid = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["pid"]
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def record(bench, what, peak, most):
    bench.record(f"the head's peak memory {what}", {"pyrun": peak}, AtMost(most), unit="MB")


def call(bench):
    hosts = ",".join(f"node{number}:1" for number in range(NODES))
    with started(bench, "--launcher", "local", "-H", hosts) as name:
        with pyrun.connect(name) as universe:
            assert universe.call(len, bytes(20 << 20), np=NODES) == [20 << 20] * NODES
        record(bench, f"for a call with 20 MiB on {NODES} nodes", peak_of_head(bench, name), 150)


def allgather(bench):
    with started(bench, "-H", f"localhost:{RANKS}") as name:
        job = ["--universe", name, "-np", RANKS, bench.python, "-c", ALLGATHER]
        bench.time([bench.pyrun, *job], limit=300)
        peak = peak_of_head(bench, name)
        record(bench, f"for an allgather of 1 MiB among {RANKS} ranks", peak, 250)


def stalled_client(bench):
    """The jobs print only when all are submitted, and their client has stopped itself."""
    with started(bench, "-H", "localhost:2") as name:
        argv = [sys.executable, "-c", STALLING_CLIENT, name, PRINT_WHEN_TOLD]
        with subprocess.Popen(argv, cwd=bench.scratch) as client:
            try:
                stopped = os.waitid(os.P_PID, client.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                assert stopped.si_code == os.CLD_STOPPED
                (bench.scratch / "go").touch()
                before, peak = 0, peak_of_head(bench, name)
                while before < peak < 1000:
                    time.sleep(SETTLED)
                    before, peak = peak, peak_of_head(bench, name)
            finally:
                client.kill()
    (bench.scratch / "go").unlink()
    record(bench, f"with a stalled client of {JOBS:,} jobs that print 3 MB each", peak, 100)
