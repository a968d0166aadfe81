"""A job's cost at the head as it grows: simulated (simulation.py), and checked against real runs.

In both, each rank puts 32 bytes, enters a barrier that spreads them, enters another, and exits.
"""

import json
import re
import subprocess
import uuid
from pathlib import Path

from benchmarks.harness import ROOT, AtMost
from benchmarks.simulation import BANDWIDTH, DELAY, FANOUT

NODES = 64, 1024, 16384
RANKS_PER_NODE = 64
REAL_HOSTS, REAL_RANKS_PER_HOST = 128, 16
LIVE_RANKS = 1000, 4000

# A rank that speaks PMI-1 itself: an MPI library's own start would drown the launcher's share.
RANK = """
ask() { echo "$1" >&"$PMI_FD"; read -r answer <&"$PMI_FD"; }
ask "cmd=put kvsname=job key=$((1000000 + PMI_RANK)) value=12345678901234567890123"
ask cmd=barrier_in
ask "cmd=get kvsname=job key=$((1000000 + (PMI_RANK + PMI_SIZE / 2) % PMI_SIZE))"
case $answer in *value=*) ask cmd=barrier_in ;; *) exit 1 ;; esac
"""
PROGRAM = ["sh", "-c", RANK]


def run(bench):
    _simulated(bench)
    _live_ranks(bench)
    _real_hosts(bench)


def _simulate(bench, nodes, ranks_per_node):
    argv = [bench.python, "-m", "benchmarks.simulation", str(nodes), str(ranks_per_node)]
    return json.loads(subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def _simulated(bench):
    sizes = {f"{nodes:,} nodes": _simulate(bench, nodes, RANKS_PER_NODE) for nodes in NODES[::-1]}
    *_, smallest = sizes

    def row(title, phase, figure, unit, *targets, scale=1):
        values = {name: phases[phase][figure] * scale for name, phases in sizes.items()}
        bench.record(f"SIMULATED, {title}", values, *targets, unit=unit)

    row("starting the daemons: messages at the head", "start", "messages", "messages")
    row("starting the daemons: the head's CPU time", "start", "cpu", "s")
    job = f"a job of {RANKS_PER_NODE} ranks a node"
    row(f"{job}: messages at the head", "job", "messages", "messages", AtMost(1, smallest))
    row(f"{job}: into the head", "job", "bytes_in", "MB", scale=1e-6)
    row(f"{job}: out of the head", "job", "bytes_out", "MB", scale=1e-6)
    row(f"{job}: the head's CPU time", "job", "cpu", "s", AtMost(5))
    row(f"{job}: the head's peak memory", "job", "peak_mb", "MB")
    link = f"{DELAY * 1e6:g} us a link and {BANDWIDTH * 8 / 1e9:g} Gb/s a node"
    row(f"{job}: critical path at {link}", "job", "critical_path", "s")


def _live_ranks(bench):
    def per_rank(count):
        return lambda: bench.time([bench.pyrun, "-np", count, *PROGRAM], limit=120) / count

    contenders = {f"{count:,} ranks": per_rank(count) for count in LIVE_RANKS[::-1]}
    *_, fewest = contenders
    bench.compare("Live ranks on one machine, for each", contenders, AtMost(1.5, fewest), runs=3)


def _real_hosts(bench):
    simulated = _simulate(bench, REAL_HOSTS, REAL_RANKS_PER_HOST)["job"]
    name = f"bench-{uuid.uuid4().hex[:8]}"
    with bench.cluster(REAL_HOSTS) as cluster:
        on_head = cluster.enter()
        hosts = ",".join(f"{node}:{REAL_RANKS_PER_HOST}" for node in cluster.nodes)
        # No heartbeat is to fall among the job's messages.
        settings = ["--fanout", FANOUT, "--heartbeat-timeout", 3600, "--start-timeout", 300]
        start = [bench.pyorted, "start", name, "-H", hosts, "--log", bench.scratch / "log"]
        started = bench.time([*on_head, *start, *settings], limit=300)
        job = [*on_head, bench.pyrun, "--universe", name, *PROGRAM]
        bench.time(job)  # The daemons import PMI's server.
        before = _counters(cluster)
        took = bench.time(job)
        real = {key: value - before[key] for key, value in _counters(cluster).items()}
        bench.time([*on_head, bench.pyorted, "stop", name])
    title = f"{REAL_HOSTS} real hosts of {REAL_RANKS_PER_HOST} ranks"
    bench.record(f"{title}, all on this machine's CPUs", {"job": took, "starting daemons": started})
    for what, key, unit, scale in (
        ("into the head", "bytes_in", "KB", 1e-3),
        ("out of the head", "bytes_out", "KB", 1e-3),
        ("the head's CPU time", "cpu", "s", 1),
    ):
        values = {"real": real[key] * scale, "simulated": simulated[key] * scale}
        bench.record(f"{title}: {what}", values, unit=unit)


def _counters(cluster):
    """The kernel's own counts, for the head's process and its links to daemons."""
    table = cluster.run("head", "ss", "-HtinpO", "state", "established", "dport != :22")

    def total(name):
        return sum(map(int, re.findall(rf"{name}:(\d+)", table)))

    [pid] = set(re.findall(r"pid=(\d+)", table))
    return {
        "bytes_in": total("bytes_received"),
        "bytes_out": total("bytes_acked"),
        "cpu": int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9,
    }
