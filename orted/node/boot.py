"""A node daemon's first steps, when a launcher has started it: see remote.py for the other side."""

import os
import sys
from typing import Any

from pyrun.orted import early
from pyrun.orted.tree.marks import IMPORTED


def main(start: dict[str, Any]) -> None:
    _take_after(*start["origin"])
    shepherd = early.prepare(start.get("resident", False))
    from pyrun.orted.node.main import run_started

    print(IMPORTED, file=sys.stdout, flush=True)
    early.silence(0, 1)
    os.chdir("/")
    run_started(start, shepherd)


def _take_after(host: str, cpus: list[int], niceness: int) -> None:
    """On our starter's own host, keep the `taskset` and `nice` that a start through srun loses."""
    if host == os.uname().nodename:
        os.nice(max(niceness - os.nice(0), 0))
        try:
            os.sched_setaffinity(0, cpus)
        except OSError:
            pass  # Our step has none of these CPUs.
