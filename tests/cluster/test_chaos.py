"""Jobs flow through a service while its ranks, clients, daemons and hosts fail at random.

The seed fixes which faults come in which order; what they hit depends on timing too.
"""

import os
import random
import re
import signal
from collections import Counter
from contextlib import suppress

import pytest

from support import processes
from support.programs import shell
from support.runner import BIN, MARK
from support.universes import Universe, new_name
from support.waiting import until

ROUNDS = 3  # Of each fault.
# Each has a detached child, which only a shepherd can find.
RANK = shell('(setsid sleep 600 &); sleep "$1"')

# It keeps six jobs in the universe until the file "enough" exists, and prints how each ends.
FLOW = """
import concurrent.futures, itertools, os, random, sys
import pyrun

name, seed, *rank = sys.argv[1:]
chance, pending = random.Random(seed), {}
with pyrun.connect(name) as universe:
    for number in itertools.count():
        while len(pending) >= 6 or (pending and os.path.exists("enough")):
            for job in concurrent.futures.wait(pending, return_when="FIRST_COMPLETED").done:
                try:
                    outcome = job.result().returncode
                except (pyrun.MappingError, concurrent.futures.CancelledError) as error:
                    outcome = type(error).__name__
                print("ended", pending.pop(job), outcome, flush=True)
        if os.path.exists("enough"):
            break
        command = [*rank, str(chance.choice([0, 0.1, 0.5]))]
        np, restarts = chance.randint(1, 5), chance.randint(0, 1)
        job = universe.submit(command, np=np, max_restarts=restarts, grace=0.2)
        pending[job] = number
        print("submitted", number, flush=True)
        if chance.random() < 0.1:
            chance.choice(list(pending)).cancel()
"""


class Chaos:
    def __init__(self, cluster, pyrun, seed):
        self.cluster, self.chance = cluster, random.Random(seed)
        self._pyrun = pyrun
        self.clients = []
        self.universe = Universe(cluster.pyrun, new_name())
        options = "--contact-file", "contact", "--head-only", "--heartbeat-timeout", 4
        self.head = cluster.pyrun.spawn(BIN / "pyorted", "serve", self.universe.address, options)
        self.head.until_output("is ready", stream="stderr")
        self.daemons = {host: self._join(host) for host in cluster.nodes}
        self.until_whole()

    def _join(self, host):
        there = self._pyrun.under(self.cluster.enter(host))
        return there.spawn(BIN / "pyorted", "serve", "--join", "contact", "--slots", 2)

    def until_whole(self):
        self.universe.until_states(**dict.fromkeys(self.cluster.nodes, "up"))

    def start_client(self):
        """Returns once the head has its job."""
        client = self.universe.pyrun.start(
            "-v", "--grace", 0.2, "-np", 2, RANK, self.chance.choice([1, 3])
        )
        client.until_output("Mapped|waiting|slots", stream="stderr")
        self.clients.append(client)

    def kill_a_rank(self, _host):
        self._kill_one_of(
            [r["pid"] for job in self.universe.json("ps")["jobs"] for r in job["ranks"]]
        )

    def kill_a_shepherd(self, host):
        ours = self.cluster.processes(host)
        self._kill_one_of([pid for _, pid, command in ours if "shepherd" in command])

    def _kill_one_of(self, pids):
        mine = f"{MARK}={self._pyrun.env[MARK]}".encode()
        for pid in [pid for pid in pids if pid and mine in processes.environ(pid)][-1:]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_a_client(self, _host):
        self.clients[-1].send_signal(signal.SIGKILL)

    def kill_a_daemon(self, host):
        self.daemons[host].discard()
        self.daemons[host] = self._join(host)

    def restart_a_daemon(self, host):
        self.daemons[host].send_signal(signal.SIGTERM)
        self.daemons[host].finished()
        self.daemons[host] = self._join(host)

    def crash_a_host(self, host):
        self.cluster.crash(host)
        self.cluster.heal(host)
        self.kill_a_daemon(host)

    def cut_a_host_briefly(self, host):
        self.cluster.cut(host)
        self.cluster.heal(host)

    def cut_a_host_until_it_is_lost(self, host):
        self.cluster.cut(host)
        until(lambda: self.universe.states()[host] == "lost", f"{host} to be lost")
        self.cluster.heal(host)

    FAULTS = [
        *(kill_a_rank, kill_a_shepherd, kill_a_client, kill_a_daemon, restart_a_daemon),
        *(crash_a_host, cut_a_host_briefly, cut_a_host_until_it_is_lost),
    ]


@pytest.mark.parametrize("seed", [1, 2])
def test_every_job_is_reported_once_and_nothing_is_left(cluster, pyrun, tmp_path, seed):
    chaos = Chaos(cluster, pyrun, seed)
    universe, chance = chaos.universe, chaos.chance
    flow = cluster.pyrun.spawn(BIN / "python", "-c", FLOW, universe.address, seed, RANK)
    faults = Chaos.FAULTS * ROUNDS
    for fault in chance.sample(faults, len(faults)):
        flow.until_output("ended", flow.stdout.count("ended") + 3)
        chaos.start_client()
        fault(chaos, chance.choice(cluster.nodes))
    (tmp_path / "enough").touch()

    told = flow.finished().expect(0).stdout
    ended = dict(pairs := re.findall(r"ended (\d+) (\S+)", told))
    assert sorted(n for n, _ in pairs) == sorted(re.findall(r"submitted (\d+)", told))
    assert {"0", "125", "CancelledError"} <= set(ended.values())
    assert set(ended.values()) <= {"0", "125", "137", "143", "CancelledError", "MappingError"}
    for client in chaos.clients:
        assert client.finished().status in (0, 125, 137, 143, -signal.SIGKILL), client.so_far()

    chaos.until_whole()
    until(lambda: not universe.json("ps")["jobs"], "no job", seen=lambda: universe.json("ps"))
    logged = Counter(map(int, re.findall(r"Job (\d+) ended", chaos.head.stderr)))
    assert logged == Counter(range(1, len(ended) + len(chaos.clients) + 1))
    assert [(node["used"], node["slots"]) for node in universe.nodes().values()] == [(0, 2)] * 4

    def strays():
        return [each for each in cluster.processes() if "sleep" in each[2]]

    until(lambda: not strays(), "no rank to be left", seen=strays)
    assert len(universe.pyrun.ok("hostname").lines) == 8
    for command in chaos.head, flow, *chaos.daemons.values(), *chaos.clients:
        assert "Traceback" not in command.stderr, command.so_far()
