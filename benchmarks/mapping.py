"""Mapping a million ranks: time, memory, growth, and the size of the map on the wire.

Each figure comes from a fresh process, which this module is too: `mapping.py NODES FLAGS...`.
"""

import json
import subprocess
import sys
import time
import timeit

NODES = 16_384
NODE = "package:2 [numa] l3:4 core:8 pu:2"
POLICIES = [
    "--map-by core --bind-to core",
    "--map-by node --bind-to core",
    "--map-by l3cache:SPAN --rank-by span --bind-to core",
    "--map-by ppr:32:package --rank-by package --bind-to core",
]


def run(bench):
    from benchmarks.harness import AtMost

    def measure(nodes, flags):
        argv = [bench.python, __file__, str(nodes), *flags.split()]
        runs = [json.loads(subprocess.check_output(argv, cwd=bench.scratch)) for _ in range(3)]
        return sorted(runs, key=lambda figures: figures["seconds"])[1]

    for flags in POLICIES:
        full, quarter = measure(NODES, flags), measure(NODES // 4, flags)
        title = f"{full['ranks']:,} ranks on {NODES:,} nodes, {flags}"
        times = {"pyrun": full["seconds"], "a quarter of it": quarter["seconds"]}
        bench.record(title, times, AtMost(2), AtMost(6, "a quarter of it"))
        bench.record("  peak memory", {"pyrun": full["megabytes"]}, AtMost(300), unit="MB")
        bench.record("  map on the wire", {"pyrun": full["bytes"] / 1000}, AtMost(100), unit="KB")
    bench.record(
        "A job of 2 ranks in a universe of 256 nodes, half of them full",
        {"pyrun": full["tiny_job"] * 1e6},
        AtMost(100),
        unit="us",
    )


def main(nodes, flags):
    from pyrun.launcher.options.command_line import parse
    from pyrun.mappers.machine import read_topology
    from pyrun.mappers.mapping import map_job, simple_placement, universe_hosts
    from pyrun.protocol.frames import pack
    from pyrun.protocol.placement import NodeOffer

    topology = read_topology(NODE)
    began = time.perf_counter()
    placement = parse(["-H", f"node[00001-{nodes}]:64", *flags, "prog"], {}).spec.placement
    offers = [NodeOffer(host.name, 64, 128, None, topology) for host in universe_hosts(placement)]
    jobmap = map_job(placement, offers)
    size = len(pack(jobmap))
    seconds = time.perf_counter() - began

    last = jobmap.on(jobmap.hosts[-1])
    assert jobmap.size == nodes * 64 and len({seat.cpus for seat in last}) == 64
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    busy = [NodeOffer(f"n{index}", 4, 4, 4, None, 4 * (index < 128)) for index in range(256)]
    tiny = simple_placement([2])
    figures = {
        "ranks": jobmap.size,
        "seconds": seconds,
        "megabytes": peak / 1024,
        "bytes": size,
        "tiny_job": min(timeit.repeat(lambda: map_job(tiny, busy), number=200, repeat=5)) / 200,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
