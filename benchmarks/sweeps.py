"""--sweep, with its journal, beside the tools that people pack small jobs with."""

import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import AtMost, RunFailed
from pyrun.protocol.journal import as_line, header
from tests.support.waiting import until

CASES = 6_000
MILLION = 1_000_000
LINE = "-H", "localhost:2", "--journal", "bench.jsonl"


@contextmanager
def _running(bench, *argv):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, argv)), cwd=bench.scratch, **quiet) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


def _many(bench):
    numbers = bench.scratch / "numbers"
    numbers.write_text("".join(f"{n}\n" for n in range(CASES)))
    hq = bench.environment("hyperqueue", "hyperqueue") / "python"
    contenders = {
        "pyrun": [bench.pyrun, *LINE, "--sweep", f"i=1..{CASES}", "true", "{i}"],
        "xargs -P2": ["xargs", "-a", numbers, "-P2", "-n1", "true"],
        "HyperQueue, without a journal": [hq, "-c", HYPERQUEUE],
    }
    if shutil.which("parallel"):
        contenders["GNU parallel"] = ["parallel", "-j2", "--joblog", "log", "-a", numbers, "true"]
    title = f"{CASES:,} one-rank cases on 2 slots"
    bench.compare(title, contenders, AtMost(1.15, "xargs -P2"), runs=3, limit=300)


HYPERQUEUE = f"""
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
    client, job = cluster.client(), Job()
    for number in range({CASES}):
        job.program(["true", str(number)], stdout=None, stderr=None)
    assert client.wait_for_jobs([client.submit(job)])
"""


def _million(bench, title, table):
    journal, marker = bench.scratch / "bench.jsonl", bench.scratch / "began"
    journal.unlink(missing_ok=True)
    marker.unlink(missing_ok=True)
    began = time.monotonic()
    with _running(bench, bench.pyrun, *LINE, "--sweep", table, "touch", marker) as sweep:
        until(marker.exists, "the first case")
        seconds = time.monotonic() - began
        until(lambda: journal.stat().st_size > 1 << 20, "thousands of cases", timeout=120)
        head, *_ = Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text().split()
        status = Path(f"/proc/{head}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    bench.record(f"{title}: until the first runs", {"pyrun": seconds}, AtMost(2))
    bench.record(f"{title}: the head's peak", {"pyrun": peak}, AtMost(200), unit="MB")


def _resume(bench):
    """The journal is written here: running a million cases would take half an hour."""
    facts = {"seconds": 1.5, "peak_memory": 1 << 24, "hosts": "node01", "restarts": 0, "ended": 1.5}
    with open(bench.scratch / "bench.jsonl", "wb") as journal:
        journal.write(as_line(header("sweep", command=["touch", "last-{i}"], started=0)))
        for n in range(1, MILLION):
            journal.write(as_line({"case": f"i-{n}", "status": 0, "values": {"i": str(n)}} | facts))
    line = *LINE, "--resume", "--sweep", f"i=1..{MILLION}", "touch", "last-{i}"
    seconds = bench.time([bench.pyrun, *line])
    if [each.name for each in bench.scratch.glob("last-*")] != [f"last-{MILLION}"]:
        raise RunFailed("the resumed sweep did not run just its last case")
    bench.record("Resuming a million cases, to run the last", {"pyrun": seconds}, AtMost(10))


def run(bench):
    _many(bench)
    _million(bench, "A range of a million cases", f"i=1..{MILLION}")
    rows = (f"mesh{n // 1000}.msh,{n % 1000},1e-{n % 7}\n" for n in range(MILLION))
    (bench.scratch / "cases.csv").write_text("mesh,seed,tolerance\n" + "".join(rows))
    _million(bench, "A CSV file of a million cases", "cases.csv")
    _resume(bench)
