"""How soon a person sees a prompt, a progress bar, the end of a failed job, or its restart."""

import os
import subprocess
import time
from functools import partial

from benchmarks.harness import AtMost, RunFailed
from benchmarks.preload import PATIENCE, STANDALONE, TORCHRUN

# Each program notes in this file the moment from which the clock runs.
NOTE = "date +%s.%N >began"
RANKS = 4
# The last rank is killed after three steps. The next attempt notes the end of its first step.
TRAINING = """
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
# torchrun keeps its store, in which gloo would find the last attempt's addresses.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000 if attempt == "0" else 1):
    optimizer.zero_grad()
    model(torch.rand(8, 64)).square().mean().backward()
    optimizer.step()
    if rank == size - 1 and step == 2:
        Path("began").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
if rank == 0:
    Path("stepped").write_text(str(time.time()))
dist.barrier()
dist.destroy_process_group()
"""


def _start(bench, count, script, *options):
    argv = [bench.pyrun, *options, "-np", str(count), "sh", "-c", script]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        argv, cwd=bench.scratch, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
    )


def _since_the_note(bench):
    return time.time() - float((bench.scratch / "began").read_text())


def _until_shown(bench, script):
    with _start(bench, 1, f"{NOTE}; {script}") as job:
        shown = os.read(job.stdout.fileno(), 1)
        seconds = _since_the_note(bench)
        job.terminate()
    if not shown:
        raise RunFailed("nothing was shown")
    return seconds


def _until_ended(bench, script):
    with _start(bench, 4, script, "--grace", "2") as job:
        job.wait()
    return _since_the_note(bench)


def _until_next_step(bench, launcher):
    script, notes = (
        bench.scratch / "training.py",
        [bench.scratch / "began", bench.scratch / "stepped"],
    )
    script.write_text(TRAINING)
    for note in notes:
        note.unlink(missing_ok=True)
    flags = [*STANDALONE, "--nproc-per-node", RANKS, "--max-restarts", 1]
    env = {"PYTHON_EXEC": str(bench.torch_python())}  # pyrun is installed apart from PyTorch.
    bench.time([*launcher, *flags, script], env=env, limit=PATIENCE)
    death, step = (float(note.read_text()) for note in notes)
    return step - death


def run(bench):
    shown = {
        "A prompt shows": "printf 'Name? '; sleep 10",
        "A progress bar shows": r"for i in $(seq 200); do printf '\r%d' $i; sleep 0.05; done",
    }
    for title, script in shown.items():
        bench.compare(title, {"pyrun": lambda s=script: _until_shown(bench, s)}, AtMost(1), runs=3)
    failing = f"trap '' TERM; [ $PYRUN_RANK = 0 ] || exec sleep 10; sleep 0.2; {NOTE}; exit 1"
    bench.compare(
        "With --grace 2, a failure ends a job whose other ranks ignore SIGTERM",
        {"pyrun": lambda: _until_ended(bench, failing)},
        AtMost(3),
        runs=3,
        warm_up=False,
    )
    launchers = {"pyrun": [bench.pyrun], "torchrun": [bench.torch_python(), *TORCHRUN]}
    bench.compare(
        f"From the death of one of {RANKS} DDP ranks to the next attempt's first step",
        {name: partial(_until_next_step, bench, argv) for name, argv in launchers.items()},
        AtMost(0.15, "torchrun"),
        runs=3,
        warm_up=False,
    )
