"""Starting jobs on one machine, from nothing."""

from benchmarks.harness import AtMost


def _launchers(bench, count):
    job = ["-np", count, "true"]
    return {
        "pyrun": [bench.pyrun, *job],
        "Hydra": [*bench.hydra, *job],
        "Open MPI": [*bench.openmpi, *job],
    }


def run(bench):
    bench.compare("-np 2 true", _launchers(bench, 2), runs=21, limit=10)
    many = _launchers(bench, 1000)
    del many["Open MPI"]  # It takes ten times as long as either.
    bench.compare("-np 1000 true", many, AtMost(0.6, "Hydra"), runs=7, limit=40)
