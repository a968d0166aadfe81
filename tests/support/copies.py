"""Starting the copies of one job, and programs that tell of their attempts."""

import socket

from .programs import python

SECRET = {"PYRUN_SECRET": "sixteen bytes or more"}
ELASTIC = "--nproc-per-node", 1, "--heartbeat-timeout", 4, "--rdzv-backend", "c10d"

# Says where it is, saves on SIGTERM, and ends when there is a file `finish`, or `fail`.
ATTEMPT = python("""
    def save(*_):
        say("saved")
        os._exit(0)
    signal.signal(signal.SIGTERM, save)
    say("attempt", os.environ["PYRUN_RESTART_COUNT"], "rank", rank, "of", size,
        "counted", os.environ["TORCHELASTIC_RESTART_COUNT"], "on", os.environ["PYRUN_NODE"])
    while not os.path.exists("finish"):
        if rank == 0 and os.path.exists("fail"):
            os.unlink("fail")
            sys.exit(3)
        time.sleep(0.02)
""")


def free_port():
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def static(pyrun, nodes=2, head="127.0.0.1"):
    """A runner for the copies of one job, which lacks only --node-rank."""
    return pyrun.using("--nnodes", nodes, "--master-addr", head, "--master-port", free_port())


def results(copies):
    return [copy.finished() for copy in copies]


def on(cluster, host):
    """A runner on one host of the test cluster."""
    runner = cluster.pyrun.under()
    runner.prefix = cluster.enter(host)
    return runner


def crash(cluster, host):
    """Kill all that runs on a host. Its peers see their links close."""
    cluster.crash(host)
    cluster.heal(host)
