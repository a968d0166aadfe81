"""Runs that find daemons on standby, each beside its peer's launch from nothing."""

import os
import signal
from contextlib import contextmanager, suppress

from benchmarks.harness import AtMost
from benchmarks.mpi import SHARED_MEMORY_ONLY, compile_hello
from benchmarks.preload import ENV, STANDALONE, TORCH_WORK, TORCHRUN
from tests.support import processes
from tests.support.waiting import until

STANDBY = "--standby", "2m"
HOSTS = 16
# After a run, pyrun gets ready for the next. Without a pause, that would slow the peer's turn.
PAUSE = 0.15
IN_A_ROW = 20


@contextmanager
def standing_by(bench, env=None):
    """Gives the options for `compare`, and stops the daemons that its runs have left."""
    tmpdir = bench.scratch / "standby"  # No other run has it, and so none shares our daemons.
    tmpdir.mkdir(exist_ok=True)
    try:
        yield {"env": {"TMPDIR": str(tmpdir), **(env or {})}, "pause": PAUSE}
    finally:
        for pid in processes.with_variable("TMPDIR", tmpdir):
            if processes.name(pid) == "pyrun-head":
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
        until(lambda: not processes.with_variable("TMPDIR", tmpdir), "the daemons to leave")


def run(bench):
    small_job(bench)
    mpi(bench)
    torch(bench)
    over_ssh(bench)


def small_job(bench):
    job = ["-np", 2, "true"]
    launchers = {"pyrun": [bench.pyrun, *STANDBY, *job], "Open MPI": [*bench.openmpi, *job]}
    loop = ["sh", "-ec", f'for _ in $(seq {IN_A_ROW}); do "$@"; done', "sh"]
    with standing_by(bench) as options:
        bench.compare("-np 2 true", launchers, AtMost(1.25, "Open MPI"), runs=21, **options)
        bench.compare(
            f"-np 2 true, {IN_A_ROW} times without a pause",
            {name: [*loop, *argv] for name, argv in launchers.items()},
            runs=3,
            warm_up=False,
            **options,
        )


def mpi(bench):
    for library, prefix, peer, native, factors in (
        ("MPICH", bench.mpich_prefix, "Hydra", bench.hydra, {2: 1.3, 16: 1.1}),
        ("Open MPI", bench.openmpi_prefix, "Open MPI", bench.openmpi, {2: 1.1, 16: 1.0}),
    ):
        hello = compile_hello(bench, prefix)
        with standing_by(bench, SHARED_MEMORY_ONLY) as options:
            for count, factor in factors.items():
                job = ["-np", count, hello, count]
                bench.compare(
                    f"MPI hello, {count} ranks of {library}",
                    {"pyrun": [bench.pyrun, *STANDBY, *job], peer: [*native, *job]},
                    AtMost(factor, peer),
                    runs=9,
                    limit=30,
                    **options,
                )


def torch(bench):
    python, script = bench.torch_python(), bench.scratch / "torch_work.py"
    script.write_text(TORCH_WORK)
    ours = [bench.pyrun, *STANDBY, "--preload", "auto", "-np", 8, python, script]
    with standing_by(bench, ENV) as options:
        bench.time(ours, env=options["env"], limit=120)
        bench.compare(
            "8 ranks import torch and all-reduce, with --preload auto, from the second run",
            {
                "pyrun": ours,
                "torchrun": [python, *TORCHRUN, *STANDALONE, "--nproc-per-node", 8, script],
            },
            AtMost(0.07, "torchrun"),
            runs=3,
            warm_up=False,
            limit=120,
            **options,
        )


def over_ssh(bench):
    with bench.cluster(HOSTS) as cluster, standing_by(bench) as options:
        hosts, job = cluster.hosts(HOSTS), ["-np", HOSTS, "true"]
        commands = {
            "pyrun": [bench.pyrun, *STANDBY, "-H", hosts, "-ppn", 1, *job],
            "Hydra": [*bench.hydra, "-hosts", hosts, *job],
        }
        bench.compare(
            f"true on {HOSTS} hosts over ssh",
            {name: [*cluster.enter(), *argv] for name, argv in commands.items()},
            AtMost(0.4, "Hydra"),
            runs=7,
            limit=20,
            **options,
        )
