"""Jobs in a universe that is already up: what one costs, what many cost, and what they leave.

Run as a program, this file times `submit` from the head of a test cluster.
"""

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pyrun

MANY = 10_000
HOSTS = 16
WORN_IN, WORN = 5_000, 50_000
BATCH = 500


def run(bench):
    one_job(bench)
    many_jobs(bench)
    wear(bench)
    over_ssh(bench)


@contextmanager
def started(bench, *options, prefix=()):
    """The name of a universe from `pyorted start`."""
    name = f"bench-{os.getpid()}"
    command = [*prefix, bench.pyorted]
    log = "--log", bench.scratch / "log"
    subprocess.run([*command, "start", name, *log, *options], check=True, stdout=subprocess.DEVNULL)
    try:
        yield name
    finally:
        subprocess.run([*command, "stop", name], check=True, stdout=subprocess.DEVNULL)


def time_submit(universe, **options):
    began = time.perf_counter()
    universe.submit(["true"], check=True, **options).result()
    return time.perf_counter() - began


def one_job(bench):
    from benchmarks.harness import AtMost

    job = ["-np", 2, "true"]
    with started(bench) as name, pyrun.connect(name) as universe:
        bench.compare(
            "pyrun --universe NAME -np 2 true",
            {
                "pyrun": [bench.pyrun, "--universe", name, *job],
                "Open MPI": [*bench.openmpi, *job],
            },
            runs=21,
            pause=0.15,  # In which pyrun gets ready for the next run, and would slow the peer.
            limit=10,
        )
        bench.compare(
            'submit(["true"], np=2).result()',
            {"pyrun": lambda: time_submit(universe, np=2), "Hydra": [*bench.hydra, *job]},
            AtMost(1, "Hydra"),
            runs=51,
            limit=10,
        )


def rate_of_queued(count):
    """Jobs a second, from the first submission to the last result. All are submitted at once."""
    with pyrun.Universe(hosts="localhost:2") as universe:
        began = time.perf_counter()
        jobs = [universe.submit(["true", str(n)], np=1) for n in range(count)]
        concurrent.futures.wait(jobs)
        assert all(job.result().returncode == 0 for job in jobs)
        return count / (time.perf_counter() - began)


def many_jobs(bench):
    from benchmarks.harness import AtLeast

    numbers = bench.scratch / "numbers"
    numbers.write_text("\n".join(map(str, range(MANY))))
    xargs = ["xargs", "-a", numbers, "-P2", "-n1", "true"]
    rates = bench.compare(
        f"{MANY:,} one-rank jobs on 2 slots",
        {"pyrun": lambda: rate_of_queued(MANY), "xargs -P2": lambda: MANY / bench.time(xargs)},
        AtLeast(0.5, "xargs -P2"),
        runs=3,
        warm_up=False,
        unit="a second",
    )
    bench.record(
        "ten times as many queued jobs",
        {f"{10 * MANY:,} jobs": rate_of_queued(10 * MANY), f"{MANY:,} jobs": rates["pyrun"]},
        AtLeast(0.95, f"{MANY:,} jobs"),  # The same rate, as far as two runs ever agree.
        unit="a second",
    )


def churn(universe, count):
    """Of each 40 jobs, two fail, one is cancelled in the queue and one while it runs."""
    for _ in range(count // BATCH):
        jobs, sleepers = [], []
        for number in range(BATCH):
            turn = number % 40
            command = ["sleep", "600"] if turn < 2 else ["false"] if turn < 4 else ["true"]
            jobs.append(universe.submit(command, np=1))
            if turn == 0:
                sleepers.append(jobs[-1])
            elif turn == 1:
                jobs[-1].cancel()
        for sleeper in sleepers:
            while not (sleeper.running() or sleeper.done()):
                time.sleep(0.002)
            sleeper.cancel()
        concurrent.futures.wait(jobs)


def footprint(bench, name):
    """The resident megabytes and the descriptors of the daemons and their shepherds."""
    command = [bench.pyorted, "status", name, "--json"]
    status = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    pids = {status["pid"], *(node["pid"] for node in status["nodes"])}
    for pid in list(pids):
        pids.update(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, descriptors


def wear(bench):
    from benchmarks.harness import AtMost

    early, late = f"after {WORN_IN:,} jobs", f"after {WORN:,} jobs"
    nodes = "--launcher", "local", "-H", "a:1,b:1"
    with started(bench, *nodes) as name, pyrun.connect(name) as universe:
        churn(universe, WORN_IN)
        before = footprint(bench, name)
        churn(universe, WORN - WORN_IN)
        after = footprint(bench, name)
    what = "of a head and two nodes, with a tenth of the jobs failing or cancelled"
    memory, descriptors = ({late: new, early: old} for new, old in zip(after, before, strict=True))
    bench.record(f"memory {what}", memory, AtMost(1.02, early), unit="MB")
    bench.record(f"descriptors {what}", descriptors, AtMost(1, early), unit="open")


def over_ssh(bench):
    from benchmarks.harness import AtMost

    with bench.cluster(HOSTS) as cluster:
        hosts, head = cluster.hosts(HOSTS), cluster.enter()
        with started(bench, "-H", hosts, prefix=head) as name:
            # With -P, so that this folder's other files do not hide the standard library's.
            timer = [*head, bench.python, "-P", __file__, name]
            bench.compare(
                f"submit of true on {HOSTS} hosts over ssh",
                {
                    "pyrun": lambda: float(subprocess.check_output(timer, timeout=60)),
                    "Hydra": [*head, *bench.hydra, "-hosts", hosts, "-np", HOSTS, "true"],
                },
                AtMost(0.2, "Hydra"),
                runs=7,
                limit=20,
            )


if __name__ == "__main__":
    with pyrun.connect(sys.argv[1]) as connected:
        print(statistics.median(time_submit(connected, np=HOSTS, per_node=1) for _ in range(5)))
