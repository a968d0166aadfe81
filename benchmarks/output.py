"""Forwarding output: 4 ranks print 400 MB of 100-byte lines, which go to /dev/null."""

from benchmarks.harness import AtMost


def run(bench):
    lines = bench.scratch / "lines"
    lines.write_bytes((b"x" * 99 + b"\n") * 1_000_000)
    job = ["-np", 4, "cat", lines]
    bench.compare(
        "4 ranks print 400 MB (Hydra tears lines)",
        {
            "pyrun": [bench.pyrun, *job],
            "Hydra": [*bench.hydra, *job],
            "Open MPI": [*bench.openmpi, *job],
        },
        AtMost(2.5, "Hydra"),
        runs=3,
    )
    bench.compare(
        "The same with a rank prefix",
        {
            "pyrun": [bench.pyrun, "-l", *job],
            "Hydra": [*bench.hydra, "-l", *job],
            "Open MPI": [*bench.openmpi, "--tag-output", *job],
        },
        AtMost(1 / 5, ("Hydra", "Open MPI")),
        runs=3,
        warm_up=False,
    )
    lines.unlink()
