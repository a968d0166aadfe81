"""Ranks really run where the map says, and people can see the map."""

import json
import os
import sys
from pathlib import Path

import pytest

from pyrun.mappers.machine import read_topology
from pyrun.protocol.hostlist import fold_numbers
from support.imports import PROFILE_IMPORTS, assert_not_loaded, imported
from support.needs import need, need_hwloc

GPUS = Path(__file__).parents[1] / "mappers/gpus.xml"
# The shell reads its own status with built-ins, so this is the mask that it was born with.
SHOW_MASK = [
    "sh",
    "-c",
    'while read -r key value; do [ "$key" = Cpus_allowed_list: ] && cpus=$value; done '
    '< /proc/$$/status; echo "$PYRUN_RANK $PYRUN_NODE $PYRUN_APPNUM $cpus"',
]


def show(*variables):
    return ["sh", "-c", "echo $PYRUN_RANK " + " ".join(f"${name}" for name in variables)]


@pytest.fixture
def two_cores():
    """The CPUs of the first two cores, as /proc writes them."""
    cores = read_topology().core
    need(len(cores) >= 2, "this needs two cores")
    return [fold_numbers(core) for core in cores[:2]]


def test_each_rank_is_born_on_its_core_and_the_report_says_so(pyrun, two_cores):
    result = pyrun.ok("-n", 2, "--bind-to", "core", "--report-bindings", SHOW_MASK)
    assert [line.split()[3] for line in result.lines] == two_cores
    for rank, cpus in enumerate(two_cores):
        assert f"{cpus} (package 0, core {rank})" in result.stderr.splitlines()[rank]


def test_binding_stays_within_the_cpus_that_pyrun_was_given(pyrun, two_cores):
    confined = pyrun.under("taskset", "-c", two_cores[1])
    assert confined.ok("--bind-to", "core", SHOW_MASK).stdout.split()[3:] == [two_cores[1]]
    confined("-n", 2, "--bind-to", "core", "true").expect(125, "2 ranks", "room for 1")


def test_a_launch_uses_the_map_of_the_dry_run(pyrun, two_cores):
    line = ["--launcher", "local", "-H", "a:2,b:2", "--map-by", "node", "--bind-to", "core"]
    line += ["-n", 3, SHOW_MASK, ":", "-n", 1, SHOW_MASK]
    planned = json.loads(pyrun.ok("--dry-run", "--json", line).stdout)["ranks"]
    expected = [f"{r['rank']} {r['host']} {r['app']} {fold_numbers(r['cpus'])}" for r in planned]
    assert pyrun.ok(line).lines == expected


@pytest.mark.slow
@pytest.mark.parametrize("level", ["core", "numa", "none"])
def test_memory_is_bound_when_asked(pyrun, level):
    need(os.path.exists("/proc/self/numa_maps"), "this kernel has no NUMA support")
    policy = ["-n", 1, "--bind-to", level, "head", "-1", "/proc/self/numa_maps"]
    assert pyrun.ok(policy).stdout.split()[1] == "default"
    assert pyrun.ok("--mem-bind", "local", policy).stdout.split()[1].startswith("bind:")


def test_ranks_get_their_share_of_threads_unless_the_user_said(pyrun, two_cores):
    confined = pyrun.under("taskset", "-c", ",".join(two_cores))
    line = ["-n", 2, show("OMP_NUM_THREADS")]
    assert confined.ok(line).lines == ["0 1", "1 1"]
    assert confined.ok(line, env={"OMP_NUM_THREADS": 7}).lines == ["0 7", "1 7"]


def test_each_rank_sees_its_own_gpus(pyrun):
    need_hwloc()
    program = show("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    described = pyrun.ok("--topology", GPUS, "--gpus-per-rank", 2, program)
    assert described.lines == ["0 0,1 0,1", "1 2,3 2,3"]
    inherited = {"CUDA_VISIBLE_DEVICES": "6,4"}
    line = ["--gpus-per-rank", 1, show("CUDA_VISIBLE_DEVICES")]
    assert pyrun.ok("-n", 2, line, env=inherited).lines == ["0 6", "1 4"]
    pyrun("-n", 3, line, env=inherited).expect(125, "3 ranks", "2 GPUs in all")


def test_a_plain_launch_reads_no_topology_and_loads_no_parser(pyrun):
    loaded = imported(pyrun.ok("-n", 2, "true", env=PROFILE_IMPORTS))
    assert "pyrun.mappers.mapping" in loaded
    ours = [f"pyrun.mappers.{name}" for name in ("sysfs", "engine", "policies", "hostfile")]
    assert_not_loaded(loaded, "pyhwloc", *ours)


def test_a_dry_run_draws_each_kind_of_node_once(pyrun):
    need_hwloc()
    line = ["-H", "node[0001-1000]:3,big:4", "--map-by", "package:PE=2", "no-such-program"]
    assert pyrun.ok("--dry-run", "--topology", "package:2 core:4 pu:2", line).stdout == (
        "3,004 ranks on 1,001 nodes, in the style of pyrun\n"
        "\n"
        "node[0001-1000]: 3 ranks each; node0001 has ranks 0-2\n"
        " package 0 core  0  1  2  3\n"
        "           rank [0   ][1   ]\n"
        " package 1 core  4  5  6  7\n"
        "           rank [2   ] .  .\n"
        "\n"
        "big: ranks 3000-3003\n"
        " package 0 core  0  1  2  3\n"
        "           rank [3000][3001]\n"
        " package 1 core  4  5  6  7\n"
        "           rank [3002][3003]\n"
    )


def test_large_and_uneven_nodes_still_fit_a_screen(pyrun):
    need_hwloc()
    uneven = ",".join(f"n{index}:{128 - index % 100}" for index in range(1000))
    line = ["-H", uneven, "--map-by", "node", "--bind-to", "core", "prog"]
    lines = pyrun.ok("--dry-run", "--topology", "package:2 core:64 pu:1", line).stdout.splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 80
    assert "more nodes" in lines[-1]


def test_the_map_and_the_hosts_are_shown_before_a_launch_but_not_on_stdout(pyrun):
    result = pyrun.ok("--display", "map,allocation", "-n", 3, sys.executable, "-c", "print('x')")
    assert result.stdout == "x\n" * 3
    result.expect(0, "3 ranks on 1 node", "ranks 0-2, not bound", "core 0", "slots not stated")
