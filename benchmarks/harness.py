"""Measures pyrun beside its peers in one run, and prints each row with its ratios and targets.

A benchmark is a module of this folder with a function `run(bench)`:

    def run(bench):
        bench.compare(
            "-np 1000 true",
            {"pyrun": [bench.pyrun, "-np", 1000, "true"], "Hydra": [*bench.hydra, ...]},
            AtMost(0.6, "Hydra"),
        )

The first contender is ours. Contenders take turns, so that a change of load meets all alike.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import Cluster, obstacle

ROOT = Path(__file__).parents[1]


class Skipped(Exception):
    """This machine cannot run the rest of a module."""


class RunFailed(Exception):
    """One run gave no figure."""


class AtMost(NamedTuple):
    """Ours is at most `factor` times the named peer's, plus `plus`; without a peer, `factor`.

    With a tuple of peers, it must hold for each.
    """

    factor: float
    peer: str | tuple[str, ...] | None = None
    plus: float = 0.0

    words = "at most"

    def holds(self, ours, theirs):
        return ours <= self.factor * theirs + self.plus


class AtLeast(AtMost):
    words = "at least"

    def holds(self, ours, theirs):
        return ours >= self.factor * theirs + self.plus


def _figure(value, unit):
    if value is None:
        return "no result"
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _assess(target, values, unit):
    """The target in words, and whether it is met: None if no peer that it names gave a figure."""
    ours = next(iter(values.values()))
    if target.peer is None:
        text, theirs = _figure(target.factor, unit), [1]
    else:
        peers = (target.peer,) if isinstance(target.peer, str) else target.peer
        text = f"{target.factor:.3g} x {' and '.join(peers)}"
        text += f" + {_figure(target.plus, unit)}" if target.plus else ""
        theirs = [values[peer] for peer in peers if values[peer] is not None]
    met = ours is not None and all(target.holds(ours, value) for value in theirs)
    return f"{target.words} {text}", met if theirs else None


class Bench:
    def __init__(self, scratch):
        self.scratch = scratch  # A folder for this run; commands start in it.
        self.python = Path(sys.executable)  # Has the wheel installed, so `import pyrun` works too.
        self.pyrun = self.python.with_name("pyrun")
        self.pyorted = self.python.with_name("pyorted")
        libraries = Path(sys.prefix).with_name("mpi")  # From `make mpi`: with mpicc and mpi4py.
        self.mpich_prefix, self.openmpi_prefix = libraries / "mpich", libraries / "openmpi"
        self.hydra = [self.mpich_prefix / "bin/mpiexec"]
        self.openmpi = [self.openmpi_prefix / "bin/mpiexec", "--allow-run-as-root"]
        self.openmpi += ["--oversubscribe", "--bind-to", "none"]
        self.missed = []
        self.rows = []  # Each title with its figures.

    def environment(self, name, *packages, python=None):
        """The bin folder of a virtual environment with these packages, kept between runs."""
        prefix = ROOT / "build/bench" / name
        stamp = prefix / ".installed"
        if not stamp.exists() or stamp.read_text() != repr(packages):
            subprocess.run([python or self.python, "-m", "venv", prefix], check=True)
            subprocess.run([prefix / "bin/pip", "install", "--quiet", *packages], check=True)
            stamp.write_text(repr(packages))
        return prefix / "bin"

    def torch_python(self):
        """That of the acceptance tests if they have been run, since it is large."""
        kept = Path(sys.prefix).with_name("acceptance") / "torch"
        if (kept / ".installed").exists():
            return kept / "bin/python"
        return self.environment("torch", "torch", "numpy") / "python"

    def cluster(self, size, slurm=False):
        """A test cluster, for a `with` block. Put `cluster.enter()` before a command."""
        if reason := obstacle(slurm):
            raise Skipped(reason)
        return Cluster(size, slurm)

    def time(self, argv, *, limit=60, env=None, stdout=subprocess.DEVNULL, pause=0.0):
        """The seconds that one command takes, after a pause. It must succeed within the limit."""
        time.sleep(pause)
        with tempfile.TemporaryFile() as errors:
            began = time.perf_counter()
            process = subprocess.Popen(
                [str(word) for word in argv],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=errors,
                cwd=self.scratch,
                env=env and os.environ | env,
                process_group=0,
            )
            try:
                ended = _wait(process, limit)
                seconds = time.perf_counter() - began
            finally:
                _stop(process)
            if not ended:
                raise RunFailed(f"not done after {limit} s")
            if process.returncode:
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip()[-300:]
                raise RunFailed(f"status {process.returncode}: {said}")
        return seconds

    def compare(self, title, contenders, *targets, runs=5, warm_up=True, unit="s", **options):
        """Print the row of the contenders' medians, and return them by name.

        A contender is an argv, which `time` is given with the `options`, or a function that
        returns one figure in `unit`. One that fails twice is not tried again.
        """
        figures = {name: [] for name in contenders}
        failures = {name: [] for name in contenders}
        for turn in range(-warm_up, runs):
            for name, job in contenders.items():
                if len(failures[name]) == 2:
                    continue
                try:
                    figure = job() if callable(job) else self.time(job, **options)
                except RunFailed as failure:
                    failures[name].append(failure)
                    continue
                if turn >= 0:
                    figures[name].append(figure)
        medians = {
            name: statistics.median(seen) if seen else None for name, seen in figures.items()
        }
        notes = [f"{name} failed: {why}" for name in contenders for why in failures[name]]
        self.record(f"{title} (median of {runs})", medians, *targets, unit=unit, notes=notes)
        if next(iter(failures.values())):
            self.missed.append(f"{title}: a run of ours failed")
        return medians

    def record(self, title, values, *targets, unit="s", notes=()):
        """Print a row of figures that were measured some other way, by name and ours first."""
        self.rows.append((title, values))
        ours, *_ = values.values()
        print(f"\n{title}")
        for index, (name, value) in enumerate(values.items()):
            ratio = f"ours is {ours / value:.3g} x" if index and ours and value else ""
            print(f"  {name:<36}{_figure(value, unit):>18}   {ratio}".rstrip())
        for note in notes:
            print(f"  {note}")
        for target in targets:
            text, met = _assess(target, values, unit)
            print(
                f"  target: {text}: {'not judged' if met is None else 'met' if met else 'MISSED'}"
            )
            if met is False:
                self.missed.append(f"{title}: {text}")
        sys.stdout.flush()


def _wait(process, limit):
    """Whether it ended in time. Popen.wait with a timeout polls, which would blur the figure."""
    waiter = threading.Thread(target=_until_exit, args=[process.pid], daemon=True)
    waiter.start()
    waiter.join(limit)
    return not waiter.is_alive()


def _until_exit(pid):
    with suppress(ChildProcessError):  # It ran out of time, and `_stop` has reaped it.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def _stop(process):
    # SIGTERM first, so that a hung launcher may still take its ranks with it.
    for number in signal.SIGTERM, signal.SIGKILL:
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
