"""A machine is one node under any of its names, and no two machines are."""

import json
import signal

import pytest

from support.programs import shell
from support.runner import BIN
from support.universes import Universe, resident

WHERE = shell('echo "$PYRUN_RANK $PYRUN_NODE $(hostname) $PYRUN_LOCAL_RANK"')


@pytest.fixture
def named(cluster):
    """On the head, `fast` is another name of node01, and `front` of the head."""
    known = (cluster.folder / "head/hosts").read_text()
    cluster.write("head", "hosts", f"{known}10.77.0.1 fast\n10.77.0.254 front\n")
    return cluster


@pytest.mark.parametrize("fanout", [1, 32])
def test_two_names_of_a_remote_host_are_one_node(cluster, fanout):
    line = "-H", "node01,10.77.0.1:2,node02", "--fanout", fanout
    assert cluster.pyrun.ok(line, WHERE).lines == [
        *(f"{rank} node01 node01 {rank}" for rank in range(3)),
        "3 node02 node02 0",
    ]
    planned = json.loads(cluster.pyrun.ok("--dry-run", "--json", line, "true").stdout)
    assert [rank["host"] for rank in planned["ranks"]] == ["node01"] * 3 + ["node02"]


def test_the_heads_host_is_one_node_though_ssh_leads_there(named):
    result = named.pyrun.ok("-H", "front,head,root@10.77.0.254", WHERE)
    assert result.lines == [f"{rank} head head {rank}" for rank in range(3)]


def test_a_port_that_leads_to_another_machine_is_another_node(cluster, tmp_path):
    (tmp_path / "hosts").write_text("head slots=1\nlocalhost slots=1 port=22\n")
    forwarded = "--ssh-args", "-o HostName=node02"
    result = cluster.pyrun.ok("--hostfile", "hosts", forwarded, WHERE)
    assert result.lines == ["0 head head 0", "1 localhost node02 0"]


def test_machines_with_one_host_name_stay_apart(cluster):
    cluster.change("node02", "hostname node01", "hostname node02")
    result = cluster.pyrun.ok("-H", "node01,node02", WHERE)
    assert result.lines == ["0 node01 node01 0", "1 node02 node01 0"]


def test_an_address_that_can_be_bound_need_not_be_ours(cluster):
    setting = "/proc/sys/net/ipv4/ip_nonlocal_bind"
    for host in "head", "node01":
        cluster.change(host, f"echo 1 > {setting}", f"echo 0 > {setting}")
    result = cluster.pyrun.ok("-H", "10.77.0.1,10.77.0.254", WHERE)
    assert result.lines == ["0 10.77.0.1 node01 0", "1 10.77.0.254 head 0"]


def test_a_universe_adds_up_the_slots_and_takes_any_name(named):
    with resident(named.pyrun, "-H", "10.77.0.1:1,node02:2,10.77.0.2:1") as universe:
        slots = {name: node["slots"] for name, node in universe.nodes().items()}
        assert slots == {"10.77.0.1": 1, "node02": 3}
        for name in "node01", "node01.example", "fast":
            assert universe.pyrun.ok("-H", name, WHERE).lines == ["0 10.77.0.1 node01 0"]
        universe.pyrun("-H", "node03", "true").expect(125, "node03", "universe has only")
        universe.pyrun("-H", "localhost", "true").expect(125, "localhost", "universe has only")


def test_localhost_is_the_clients_host(cluster, pyrun):
    with resident(cluster.pyrun, "-H", "head,node01", "--contact-file", "contact"):
        remote = Universe(pyrun.under(cluster.enter("node01")), "./contact")
        assert remote.pyrun.ok("-H", "localhost", WHERE).lines == ["0 node01 node01 0"]


def test_a_service_on_a_machine_that_is_a_node_already_adds_none(cluster, pyrun):
    options = "-H", "10.77.0.1", "--contact-file", "contact", "--log", "log"
    with resident(cluster.pyrun, options) as universe:
        join = BIN / "pyorted", "serve", "--join", "contact"
        service = pyrun.under(cluster.enter("node01")).spawn(join)
        service.until(lambda: "same machine" in (pyrun.cwd / "log").read_text())
        assert universe.states() == {"10.77.0.1": "up"}
        service.send_signal(signal.SIGTERM)
        service.finished()


def test_an_address_selects_from_an_allocation(slurm):
    pyrun = slurm.pyrun.under("salloc", "--quiet", "-N2", "--ntasks-per-node=2")
    result = pyrun.ok("-H", "10.77.0.2,node02", WHERE)
    assert result.lines == ["0 node02 node02 0", "1 node02 node02 1"]
