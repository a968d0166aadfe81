"""One copy of the launcher on each host of the test cluster, beside torchrun."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial

from benchmarks.harness import AtMost, RunFailed
from benchmarks.preload import TORCHRUN

HOSTS = 8
LIMIT = 180
# No import of torch: that is the program's time, and this is the launcher's.
PROGRAM = """
import os, sys, time
with open("lines", "a") as lines:
    print(time.time(), os.environ["WORLD_SIZE"], file=lines)
time.sleep(float(sys.argv[1]))
"""
# As DDP's ranks do, these fail as soon as their connection to a peer breaks.
CONNECTED = """
import os, select, socket, sys, time
rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
if rank == 0:
    server = socket.create_server(("", 20000 + size))
    peers = [server.accept()[0] for _ in range(size - 1)]
else:
    peers = []
    while not peers:
        try:
            peers = [socket.create_connection((os.environ["MASTER_ADDR"], 20000 + size))]
        except OSError:
            time.sleep(0.01)
with open("lines", "a") as lines:
    print(time.time(), size, file=lines)
select.select(peers, [], [])
sys.exit("A peer is gone.")
"""


@contextmanager
def _copies(bench, cluster, hosts, argv):
    (bench.scratch / "lines").write_text("")
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    words = list(map(str, argv))
    copies = [
        subprocess.Popen([*cluster.enter(host), *words], cwd=bench.scratch, **quiet)
        for host in hosts
    ]
    try:
        yield
    finally:
        for _, pid, _ in cluster.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for copy in copies:
            copy.wait()
        cluster.until_empty()


def _until_lines(bench, size):
    """The time at which the last rank of an attempt of this size wrote its line."""
    deadline = time.time() + LIMIT
    while time.time() < deadline:
        rows = [line.split() for line in (bench.scratch / "lines").read_text().splitlines()]
        if len(times := [float(row[0]) for row in rows if row[1:] == [str(size)]]) >= size:
            return times[size - 1]
        time.sleep(0.05)
    raise RunFailed(f"no attempt of {size} ranks after {LIMIT} s")


def run(bench):
    launchers = {"pyrun": [bench.pyrun], "torchrun": [bench.torch_python(), *TORCHRUN]}
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=node01:29400", "--rdzv-id=bench"
    (bench.scratch / "first.py").write_text(PROGRAM)
    (bench.scratch / "connected.py").write_text(CONNECTED)
    with bench.cluster(HOSTS) as cluster:

        def meet(launcher):
            began, argv = time.time(), [*launcher, *meeting, f"--nnodes={HOSTS}", "first.py", 600]
            with _copies(bench, cluster, cluster.nodes, argv):
                return _until_lines(bench, HOSTS) - began

        def recover(launcher):
            argv = [*launcher, *meeting, "--nnodes=2:3", "--max-restarts=3", "connected.py"]
            with _copies(bench, cluster, cluster.nodes[:3], argv):
                _until_lines(bench, 3)
                doomed, began = cluster.processes("node03"), time.time()
                for _, pid, _ in doomed:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                return _until_lines(bench, 2) - began

        for title, measure in (
            (f"{HOSTS} copies meet, and every rank writes its first line", meet),
            ("From the crash of one node of 2:3 to the next attempt's first lines", recover),
        ):
            contenders = {name: partial(measure, path) for name, path in launchers.items()}
            bench.compare(title, contenders, AtMost(1 / 3, "torchrun"), runs=3, warm_up=False)
