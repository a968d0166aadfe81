"""The `testcluster` script from Python: real hosts with sshd and Slurm. Benchmarks use it too."""

import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

from .waiting import until

SCRIPT = Path(__file__).with_name("testcluster")
_TOOLS = ["ip", "nft", "ssh", "sshd"]
_SLURM_TOOLS = ["munged", "slurmctld", "slurmd", "srun"]
_GRID_ENGINE_TOOLS = ["sge_qmaster", "sge_execd", "qrsh"]
_FLAGS = {
    False: [],
    True: ["--slurm"],
    "pgid": ["--slurm", "--pgid"],
    "gridengine": ["--gridengine"],  # In Slurm's place.
}
_SERVICE = re.compile("sshd|slurm|srun|salloc")


def obstacle(slurm=False):
    """Why this machine cannot make a cluster, or None."""
    if os.geteuid() != 0:
        return "the test cluster needs root"
    schedulers = _GRID_ENGINE_TOOLS if slurm == "gridengine" else _SLURM_TOOLS * bool(slurm)
    for tool in _TOOLS + schedulers:
        if not shutil.which(tool, path="/usr/sbin:/usr/bin:/sbin:/bin"):
            return f"the test cluster needs {tool}: run `tests/support/testcluster install`"
    return None


class Cluster:
    """The hosts `head` and `node01`, `node02`..., which exist inside a `with` block."""

    def __init__(self, size, slurm=False):
        self.name = f"pyrun-{os.getpid()}-{uuid.uuid4().hex[:6]}"
        self.slurm = slurm
        self.nodes = [f"node{number:02}" for number in range(1, size + 1)]
        self.folder = Path("/var/lib/testcluster", self.name)
        self.pyrun = None  # In a test, its Runner, on the head.
        self._harmed = set()
        self._originals = {}
        self._undo = []

    def __enter__(self):
        self._do("up", str(len(self.nodes)), *_FLAGS[self.slurm])
        return self

    def __exit__(self, *_):
        self._do("down")

    def _do(self, *args):
        done = subprocess.run([SCRIPT, "--name", self.name, *args], capture_output=True, text=True)
        assert done.returncode == 0, f"testcluster {' '.join(args)}: {done.stderr}"
        return done.stdout

    def hosts(self, count):
        """The first nodes, as -H takes them."""
        assert count <= len(self.nodes)
        return ",".join(self.nodes[:count])

    def one_rank_each(self, count, *flags):
        """A Runner for jobs with a rank on each of the first nodes."""
        return self.pyrun.using("-H", self.hosts(count), "-ppn", 1, *flags)

    @staticmethod
    def address(host):
        return f"10.77.0.{254 if host == 'head' else int(host.removeprefix('node'))}"

    def enter(self, host="head"):
        """The words to put before a command to run it on a host, with its pid unchanged."""
        return [str(SCRIPT), "--name", self.name, "exec", host]

    def run(self, host, *argv):
        """The output of a command on a host, which must succeed."""
        return self._do("exec", host, *argv)

    def cut(self, host):
        """Drop the host's packets in silence."""
        self._harmed.add(host)
        self._do("cut", host)

    def crash(self, host):
        """Kill all that runs on the host."""
        self._harmed.add(host)
        self._do("crash", host)

    def heal(self, host):
        self._do("heal", host)
        self._harmed.discard(host)

    def write(self, host, name, text):
        """Replace a host's `bashrc` or `hosts` file until the next `restore`."""
        path = self.folder / host / name
        self._originals.setdefault(path, path.read_text())
        path.write_text(text)

    def change(self, host, script, undo):
        """Run a shell script on a host now, and another at the next `restore`."""
        self.run(host, "sh", "-ec", script)
        self._undo.append((host, "sh", "-ec", undo))

    def clear_tmp(self):
        """Remove what earlier tests have left in each node's TMPDIR, as by crashing the node."""
        for node in self.nodes:
            self.run(node, "sh", "-c", "rm -rf /run/tmp/pyrun-*")

    def firewall(self, host, rule):
        """Filter, by an nftables rule, the new connections that come to a host, except ssh's."""
        passed = "iifname lo accept; tcp dport 22 accept; tcp flags != syn accept"
        chain = f"chain input {{ type filter hook input priority 0; {passed}; {rule}; }}"
        self.change(host, f"nft 'table inet site {{ {chain}; }}'", "nft delete table inet site")

    def processes(self, host=None):
        """(host, pid, command line) of all that runs, services aside."""
        rows = (line.split(" ", 2) for line in self._do("ps", *filter(None, [host])).splitlines())
        return [(host, int(pid), command) for host, pid, command in rows]

    def listening(self, host):
        """(address, port) of the TCP sockets on which other hosts can reach pyrun on this one."""
        rows = [line.split() for line in self.run(host, "ss", "-Hltnp").splitlines()]
        ours = (row[3].rpartition(":") for row in rows if not _SERVICE.search(row[-1]))
        return [(address, int(port)) for address, _, port in ours if address != "127.0.0.1"]

    def until_empty(self, timeout=30):
        """Wait until nothing runs on any host."""
        until(lambda: not self.processes(), "empty hosts", timeout=timeout, seen=self.processes)

    def restore(self):
        """Undo every fault and every change."""
        while self._undo:
            self.run(*self._undo.pop())
        for host in list(self._harmed):
            self.heal(host)
        while self._originals:
            path, text = self._originals.popitem()
            path.write_text(text)
