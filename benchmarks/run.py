"""`make bench [ONLY="name..."]`: runs this folder's benchmarks, and fails if a target is missed."""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import plot
from benchmarks.harness import ROOT, Bench, Skipped

PLOT = "docs/performance.svg"


def main(names):
    files = Path(__file__).parent.glob("*.py")
    known = sorted(file.stem for file in files if "\ndef run(bench" in file.read_text())
    if unknown := set(names) - set(known):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. There are: {', '.join(known)}.")
    for name in "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED":
        os.environ.pop(name, None)
    cores = len(os.sched_getaffinity(0))
    print(f"Python {platform.python_version()}, {cores} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory(prefix="pyrun-bench-") as scratch:
        bench, rows = Bench(Path(scratch)), []
        for name in names or known:
            print(f"\n== {name} ==", flush=True)
            try:
                importlib.import_module(f"benchmarks.{name}").run(bench)
            except Skipped as reason:
                print(f"Skipped: {reason}.")
            rows += [(name, *row) for row in bench.rows]
            bench.rows.clear()
    if plot.draw(rows, ROOT / PLOT):
        print(f"\n{PLOT} is redrawn.")
    if bench.missed:
        sys.exit("\nMissed:\n  " + "\n  ".join(bench.missed))


if __name__ == "__main__":
    main(sys.argv[1:])
