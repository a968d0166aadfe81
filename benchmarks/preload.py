"""--preload: ranks that import large packages, beside launchers whose ranks each import them."""

import fcntl
import os
import shutil
import subprocess
import uuid
from functools import partial

from benchmarks.harness import AtMost, RunFailed, Skipped
from tests.support import processes

RANKS = 32
OURS = "pyrun --preload auto"
PEERS = "Hydra", "Open MPI"
# pyrun and torchrun would set this themselves. The others' ranks must not pay for idle threads.
ENV = {"OMP_NUM_THREADS": "1"}
PATIENCE = 600
TORCHRUN = "-m", "torch.distributed.run"  # What the command `torchrun` runs.
STANDALONE = "--standalone", "--local-addr", "127.0.0.1"

WORK = """
import numpy, scipy.linalg, pandas
assert scipy.linalg.det(pandas.DataFrame(numpy.eye(8)).to_numpy()) == 1
"""
TORCH_WORK = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
dist.destroy_process_group()
"""
# Ranks stay until the lock is released, so that the memory of all is there at once.
HOLD = """
import fcntl, os
os.write(1, b"@\\n")
with open("lock") as lock:
    fcntl.flock(lock, fcntl.LOCK_SH)
"""


def _script(bench, name, text):
    (bench.scratch / name).write_text(text)
    return bench.scratch / name


def _memory(bench, argv, ranks):
    """MiB in all processes of the job, the launcher's included, with shared pages counted once."""
    mark = uuid.uuid4().hex
    env = os.environ | ENV | {"BENCH_MARK": mark}
    with open(bench.scratch / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        command = ["timeout", str(PATIENCE), *map(str, argv)]
        with subprocess.Popen(command, cwd=bench.scratch, env=env, **streams) as job:
            waiting = 0
            while waiting < ranks and (data := job.stdout.read1()):
                waiting += data.count(b"@")
            total = sum(map(processes.memory, processes.with_variable("BENCH_MARK", mark)))
            lock.close()
            job.communicate()
    if job.returncode or waiting < ranks:
        raise RunFailed(f"status {job.returncode}, after {waiting} ranks had started")
    return total / (1 << 20)


def _files_opened(bench, argv):
    """Attempts to open something on a file system, by all processes of the job."""
    log = bench.scratch / "opened"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", log, "-e", "trace=open,openat"]
    bench.time([*strace, *argv], env=ENV, limit=PATIENCE)
    paths = (line.partition('"')[2] for line in log.read_text(errors="replace").splitlines())
    return sum(bool(path) and not path.startswith(("/proc", "/sys", "/dev")) for path in paths)


def _compare_memory(bench, title, launchers, ranks, *targets):
    contenders = {name: partial(_memory, bench, argv, ranks) for name, argv in launchers.items()}
    bench.compare(f"{title}: summed PSS", contenders, *targets, runs=1, warm_up=False, unit="MiB")


def _scientific(bench, script, ranks=RANKS):
    job = ["-np", ranks, bench.environment("scientific", "numpy", "scipy", "pandas") / "python"]
    return {
        OURS: [bench.pyrun, "--preload", "auto", *job, script],
        "Hydra": [*bench.hydra, *job, script],
        "Open MPI": [*bench.openmpi, *job, script],
    }


def _torch(bench, script, ranks):
    python = bench.torch_python()
    job = ["-np", ranks, python, script]
    return {
        OURS: [bench.pyrun, "--preload", "auto", *job],
        "pyrun": [bench.pyrun, *job],
        "torchrun": [python, *TORCHRUN, *STANDALONE, "--nproc-per-node", ranks, script],
    }


def run(bench):
    options = {"runs": 3, "env": ENV, "limit": PATIENCE}
    title = f"{RANKS} ranks import NumPy, scipy.linalg and pandas"
    work = _script(bench, "work.py", WORK)
    bench.compare(title, _scientific(bench, work), AtMost(0.1, "Hydra"), **options)
    holding = _scientific(bench, _script(bench, "hold.py", WORK + HOLD))
    _compare_memory(bench, title, holding, RANKS, AtMost(1 / 3, PEERS))

    torch_title = "8 ranks import torch and all-reduce"
    torch_work = _script(bench, "torch_work.py", TORCH_WORK)
    bench.compare(torch_title, _torch(bench, torch_work, 8), AtMost(1, "torchrun"), **options)
    holding = _torch(bench, _script(bench, "torch_hold.py", TORCH_WORK + HOLD), 8)
    _compare_memory(bench, torch_title, holding, 8, AtMost(1, "torchrun"))

    if not shutil.which("strace"):
        raise Skipped("counting the files that are opened needs strace")
    few = f"{OURS}, 2 ranks"
    launchers = _scientific(bench, work) | {few: _scientific(bench, work, 2)[OURS]}
    counts = {name: partial(_files_opened, bench, argv) for name, argv in launchers.items()}
    bench.compare(
        f"{title}: files opened",
        counts,
        AtMost(1, few, plus=10),
        runs=1,
        warm_up=False,
        unit="files",
    )
