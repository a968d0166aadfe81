"""A node daemon's first steps, when a launcher has started it: see remote.py for the other side."""

import os
import sys

from pyrun.orted import early

IMPORTED = "pyrun-daemon: imported"


def main(start: dict[str, object]) -> None:
    shepherd = early.prepare()
    from pyrun.orted.node.main import run_started

    print(IMPORTED, file=sys.stdout, flush=True)
    early.silence(0, 1)
    os.chdir("/")
    run_started(start, shepherd)
