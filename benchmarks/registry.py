"""The registry's rates as a rank sees them, and what `pyrun.init()` costs a rank.

Run as a program, this file is that rank.
"""

import json
import statistics
import subprocess
import sys
import time

SEGMENT = "bench"
BATCH = 1000


def run(bench):
    from benchmarks.harness import AtLeast, AtMost

    def in_a_rank(*argv):
        command = [bench.pyrun, "-np", "1", bench.python, *argv]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600)
        return json.loads(done.stdout)

    # With -P, so that this folder's other files do not hide the standard library's.
    figures = in_a_rank("-P", __file__)
    for kind, least in ("single", 10_000), ("compound", 100_000):
        for operation, rate in figures[kind].items():
            bench.record(f"{kind} {operation}", {"pyrun": rate}, AtLeast(least), unit="a second")
    small, large = figures["lookup"]
    bench.record(
        "look-ups by token",
        {"among 1,000,000 entries": large, "among 10,000 entries": small},
        AtLeast(0.8, "among 10,000 entries"),
        unit="a second",
    )
    timed = "import time; t = time.perf_counter(); import pyrun; pyrun.init(); "
    timed += "print(time.perf_counter() - t)"
    bench.compare(
        "import pyrun and init() in a rank",
        {"pyrun": lambda: in_a_rank("-c", timed)},
        AtMost(0.030),
        runs=9,
    )


def rate(work, count, rounds=7):
    """The median, of operations a second, where `work(number)` does `count` of them."""
    rates = []
    for number in range(rounds):
        began = time.perf_counter()
        work(number)
        rates.append(count / (time.perf_counter() - began))
    return statistics.median(rates)


def measure():
    import pyrun

    registry = pyrun.init().registry
    operations = {
        "put": lambda target, n: target.put(SEGMENT, ["all", f"e{n}"], {"value": n}),
        "get": lambda target, n: target.get(SEGMENT, f"e{n}"),
        "increment": lambda target, n: target.increment(SEGMENT, "counter", "value"),
    }

    def singly(operation, numbers):
        for number in numbers:
            operation(registry, number)

    def in_compounds(operation, numbers):
        for start in range(0, len(numbers), BATCH):
            compound = pyrun.Compound()
            for number in numbers[start : start + BATCH]:
                operation(compound, number)
            registry.execute(compound)

    def rates(way, count):
        """Each round puts entries that are new, and later gets those."""
        registry.delete_segment(SEGMENT)
        return {
            name: rate(lambda n, do=do: way(do, range(n * count, (n + 1) * count)), count)
            for name, do in operations.items()
        }

    def lookup_rate(size):
        step = size // 5000
        return rate(lambda n: singly(operations["get"], range(n % step, size, step)), 5000)

    figures = {"single": rates(singly, 2000), "compound": rates(in_compounds, 20_000), "lookup": []}
    registry.delete_segment(SEGMENT)
    for held, size in (0, 10_000), (10_000, 1_000_000):
        in_compounds(operations["put"], range(held, size))
        figures["lookup"].append(lookup_rate(size))
    return figures


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
