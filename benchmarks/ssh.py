"""Starting a job on 16 hosts of the test cluster, over ssh."""

HOSTS = 16


def run(bench):
    with bench.cluster(HOSTS) as cluster:
        hosts = cluster.hosts(HOSTS)
        job = ["-np", HOSTS, "true"]
        commands = {
            "pyrun": [bench.pyrun, "-H", hosts, "-ppn", 1, *job],
            "Hydra": [*bench.hydra, "-hosts", hosts, *job],
            "Open MPI": [*bench.openmpi, "--prefix", bench.openmpi_prefix, "-H", hosts, *job],
        }
        bench.compare(
            f"true on {HOSTS} hosts over ssh",
            {name: [*cluster.enter(), *argv] for name, argv in commands.items()},
            runs=5,
            limit=20,
        )
