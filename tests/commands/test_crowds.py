"""Many clients, many messages and many receivers cost a daemon no more than they must."""

import resource
import sys
from pathlib import Path

import pytest

from support.ranks import rank_program
from support.universes import pretend, resident, until_told
from support.waiting import until

CLIENTS = 130
CROWD = f"""
import concurrent.futures, os, sys, time, pyrun

def visit(_):
    with pyrun.connect(sys.argv[1]) as universe:
        os.write(1, b"in\\n")
        while not os.path.exists("leave"):
            time.sleep(0.2)
        return universe.run(["true"], np=1).returncode

with concurrent.futures.ThreadPoolExecutor({CLIENTS}) as pool:
    assert list(pool.map(visit, range({CLIENTS}))) == [0] * {CLIENTS}
"""


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.slow
def test_a_head_that_is_short_of_descriptors_serves_its_clients_in_turn(pyrun, tmp_path):
    with resident(pyrun, "-H", "localhost:2") as universe:
        head = universe.json("status")["pid"]
        resource.prlimit(head, resource.RLIMIT_NOFILE, (128, 128))
        job, _ = universe.running(until_told("go"))
        crowd = pyrun.spawn(sys.executable, "-c", CROWD, universe.address)
        crowd.until_output("in", 60)
        (tmp_path / "go").touch()
        job.finished().expect(0)
        (tmp_path / "leave").touch()
        assert len(crowd.finished().expect(0).lines) == CLIENTS


def test_a_head_without_any_descriptor_serves_a_client_when_it_has_one_again(pyrun):
    with resident(pyrun) as universe:
        head = universe.json("status")["pid"]
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        resource.prlimit(head, resource.RLIMIT_NOFILE, (3, limits[1]))
        job = universe.pyrun.start("-np", 1, "true")
        sockets = Path(f"/proc/{head}/net/unix")
        until(lambda: sockets.read_text().count(universe.address) > 1, "the client to knock")
        resource.prlimit(head, resource.RLIMIT_NOFILE, limits)
        job.finished().expect(0)


@pytest.mark.slow
def test_shipped_files_and_gathered_values_are_not_copied_for_each_receiver(pyrun, tmp_path):
    (tmp_path / "data").write_bytes(bytes(16 << 20))
    program = rank_program("""
        import os
        assert os.path.getsize(os.environ["PYRUN_SHIPPED"] + "/data") == 16 << 20
        gathered = me.allgather(bytes([me.rank]) * (1 << 20))
        assert gathered == [bytes([rank]) * (1 << 20) for rank in range(me.size)]
    """)
    with resident(pyrun, pretend("a:7,b:1,c:1,d:1,e:1,f:1")) as universe:
        head, node = universe.json("status")["pid"], universe.nodes()["a"]["pid"]
        before = {pid: peak_memory(pid) for pid in (head, node)}
        universe.pyrun.ok("-np", 12, "--ship", "data", program)
        for pid, idle in before.items():
            assert peak_memory(pid) - idle < 80 << 20
