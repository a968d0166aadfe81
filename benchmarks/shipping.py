"""1 GB to 8 hosts of the test cluster, beside one scp for each; and the daemons' peak memory."""

import os
import shlex
import subprocess

from benchmarks.harness import AtMost, RunFailed

HOSTS = 8
SIZE = 10**9
_BLOCK = 10**6

# A rank's parent is its shepherd, whose parent is the daemon. With a rank on the head's host too,
# one of the daemons is the head.
_PEAK = """
    test $(stat -c %s "$1") = {size} &&
    awk '/VmHWM/ {{print $2}}' /proc/$(awk '/PPid/ {{print $2}}' /proc/$PPID/status)/status
"""


def run(bench, size=SIZE):
    data = bench.scratch / "shipped"
    with open(data, "wb") as file:
        for _ in range(size // _BLOCK):
            file.write(os.urandom(_BLOCK))
    try:
        with bench.cluster(HOSTS) as cluster:
            compare(bench, cluster, data)
            peak_memory(bench, cluster, data)
    finally:
        data.unlink()


def compare(bench, cluster, data):
    """Both write to the TMPDIR of each host, which is in memory. Our time includes the removal."""
    ours = [bench.pyrun, "-H", cluster.hosts(HOSTS), "-ppn", 1, "--ship", data, "true"]
    copy = f"scp -q {shlex.quote(str(data))} $0:/run/tmp/copy"
    each = f"printf '%s\\n' {' '.join(cluster.nodes)} | xargs -P 0 -n 1 sh -c {shlex.quote(copy)}"

    def scp():
        try:
            return bench.time([*cluster.enter(), "sh", "-c", each], limit=300)
        finally:
            for node in cluster.nodes:
                cluster.run(node, "rm", "-f", "/run/tmp/copy")

    bench.compare(
        f"shipping {data.stat().st_size / 1e9:g} GB to {HOSTS} hosts",
        {"pyrun": [*cluster.enter(), *ours], "parallel scp": scp},
        AtMost(1, "parallel scp"),
        runs=3,
        warm_up=False,
        limit=300,
    )


def peak_memory(bench, cluster, data):
    hosts, script = f"head,{cluster.hosts(HOSTS)}", _PEAK.format(size=data.stat().st_size)
    job = [bench.pyrun, "-H", hosts, "-ppn", 1, "--ship", data, "sh", "-c", script, "sh", data]
    done = subprocess.run([*cluster.enter(), *map(str, job)], capture_output=True, timeout=300)
    if done.returncode:
        raise RunFailed(done.stderr.decode())
    peak = max(map(int, done.stdout.split())) * 1024 / 1e6
    bench.record(
        "the largest daemon's peak memory meanwhile", {"pyrun": peak}, AtMost(100), unit="MB"
    )
