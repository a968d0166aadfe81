"""Starting a job on 16 hosts of the test cluster, over ssh."""

import shlex

from benchmarks.harness import AtMost

HOSTS = 16
IMPORTS = "import uvloop, msgpack"
FLOOR = "parallel ssh and imports"


def run(bench):
    with bench.cluster(HOSTS) as cluster:
        hosts = cluster.hosts(HOSTS)
        job = ["-np", HOSTS, "true"]
        remote = shlex.join([str(bench.python), "-c", IMPORTS])
        host_list = bench.scratch / "hosts"
        host_list.write_text("\n".join(cluster.nodes))
        commands = {
            "pyrun": [bench.pyrun, "-H", hosts, "-ppn", 1, *job],
            "Hydra": [*bench.hydra, "-hosts", hosts, *job],
            "Open MPI": [*bench.openmpi, "--prefix", bench.openmpi_prefix, "-H", hosts, *job],
            FLOOR: ["xargs", "-a", host_list, "-P", HOSTS, "-I@", "ssh", "@", remote],
        }
        bench.compare(
            f"true on {HOSTS} hosts over ssh",
            {name: [*cluster.enter(), *argv] for name, argv in commands.items()},
            AtMost(1.3, FLOOR),
            runs=7,
            limit=20,
        )
