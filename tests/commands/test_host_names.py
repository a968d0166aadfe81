"""However this machine is named, it is one node."""

import json
import os

import pytest

from support.programs import python, shell
from support.universes import pretend, resident

OWN = os.uname().nodename
NO_SSH = "--ssh-command", "false"
WHERE = shell('echo "$PYRUN_RANK $PYRUN_NODE $PYRUN_LOCAL_RANK/$PYRUN_LOCAL_SIZE"')
FILES = {
    "hosts": f"localhost slots=2\n{OWN} slots=1\n",
    "one": f"{OWN} slots=3\n",
    "ranks": f"rank 0=localhost slot=0\nrank 1={OWN} slot=0\nrank 2=127.0.0.1 slot=0\n",
}


def together(node, size):
    return [f"{rank} {node} {rank}/{size}" for rank in range(size)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "node"),
    [
        (["-H", f"localhost,{OWN},127.0.0.1"], "localhost"),
        (["-H", f"{OWN}:2,127.0.1.1:1"], OWN),
        (["-H", f"localhost,{OWN.upper()},localhost", "--map-by", "seq"], "localhost"),
        (["--hostfile", "hosts"], "localhost"),
        (["--hostfile", "one", "-H", "localhost"], OWN),
        (["--rankfile", "ranks", "--bind-to", "none"], "localhost"),
        (["--rankfile", "ranks", "--bind-to", "none", "-H", f"{OWN}:3"], OWN),
        (["-H", "localhost:2", WHERE, ":", "-H", OWN], "localhost"),
    ],
)
def test_its_names_add_up_in_a_launch_and_in_a_dry_run(pyrun, tmp_path, line, node):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert pyrun.ok(NO_SSH, line, WHERE).lines == together(node, 3)
    planned = json.loads(pyrun.ok("--dry-run", "--json", line, WHERE).stdout)
    assert [rank["host"] for rank in planned["ranks"]] == [node] * 3


def test_stated_slots_are_a_limit_together(pyrun):
    pyrun("-H", f"localhost:1,{OWN}:2", "-n", 4, "true").expect(125, "3 slots")


def test_the_allocation_is_shown_and_checked_as_one_host(pyrun):
    hosts = "-H", f"localhost:1,{OWN}:2"
    pyrun(hosts, "--display-allocation", "true").expect(0, "1 host", "localhost: 3 slots, 3 ranks")
    assert "3 ranks on localhost" in pyrun.ok(hosts, "--check", "true").stdout


def test_pretend_nodes_stay_apart(pyrun):
    hosts = pretend(f"localhost,{OWN}")
    assert pyrun.ok(hosts, WHERE).lines == ["0 localhost 0/1", f"1 {OWN} 0/1"]
    assert "on 2 nodes" in pyrun.ok("--dry-run", hosts, "true").stdout


def test_a_dry_run_takes_a_short_name_for_the_one_full_name_that_fits(pyrun):
    line = "--dry-run", "--json", "-H", "a,a.example,b,b.one.example,b.two.example", "true"
    hosts = [rank["host"] for rank in json.loads(pyrun.ok(line).stdout)["ranks"]]
    assert hosts == ["a", "a", "b", "b.one.example", "b.two.example"]


def test_a_universe_has_it_once_and_knows_its_other_names(pyrun):
    with resident(pyrun, NO_SSH, "-H", "localhost:1,127.0.0.1:2") as universe:
        slots = {name: node["slots"] for name, node in universe.nodes().items()}
        assert slots == {"localhost": 3}
        assert universe.pyrun.ok("-H", f"{OWN},127.0.0.1", WHERE).lines == together("localhost", 2)


def test_the_python_api_and_a_spawning_rank_may_use_any_name(pyrun):
    parent = python(f"import pyrun; pyrun.init().spawn({WHERE}, np=1, hosts=[{OWN!r}])")
    assert pyrun.ok("-H", "localhost:2", "-n", 1, parent).lines == together("localhost", 1)
    caller = f"import pyrun; pyrun.run({WHERE}, hosts='localhost,{OWN}')"
    result = pyrun.run(python("")[:2], caller).expect(0)
    assert result.lines == together("localhost", 2)
