import pytest

from pyrun.orted.inside.memory_policy import memory_nodes

DISTANCES = {0: "10 12 32 32", 1: "12 10 32 32", 2: "32 32 10 12", 4: "20 20 12 10"}


@pytest.mark.parametrize(
    ("allowed", "cpus", "nodes"),
    [
        ("00000000,00000017", (1,), {1}),
        ("00000000,00000005", (1,), {0}),
        ("00000000,00000005", (0, 4), {0, 2}),
        ("00000000,00000003", (4,), {0, 1}),
        (None, (1,), {1}),
    ],
)
def test_cpus_whose_node_has_no_memory_get_the_nearest_that_has(tmp_path, allowed, cpus, nodes):
    for node, row in DISTANCES.items():
        (tmp_path / f"sys/devices/system/cpu/cpu{node}/node{node}").mkdir(parents=True)
        (tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (tmp_path / f"sys/devices/system/node/node{node}/distance").write_text(row)
    (tmp_path / "proc/self").mkdir(parents=True)
    mems = f"Mems_allowed:\t{allowed}\n" if allowed else ""
    (tmp_path / "proc/self/status").write_text(f"Name:\tpython\n{mems}")
    assert memory_nodes(cpus, str(tmp_path)) == nodes
