"""Starting jobs on one machine, from nothing."""

from benchmarks.harness import AtMost

IMPORTS = "import uvloop, click, msgpack"


def _launchers(bench, count):
    job = ["-np", count, "true"]
    return {
        "pyrun": [bench.pyrun, *job],
        "Hydra": [*bench.hydra, *job],
        "Open MPI": [*bench.openmpi, *job],
    }


def run(bench):
    floor = {IMPORTS: [bench.python, "-c", IMPORTS]}
    bench.compare(
        "-np 2 true", _launchers(bench, 2) | floor, AtMost(1.3, IMPORTS), runs=31, limit=10
    )
    bench.compare("-np 1000 true", _launchers(bench, 1000), AtMost(0.6, "Hydra"), limit=40)
