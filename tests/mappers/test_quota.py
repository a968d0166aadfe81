"""A CPU quota lowers the counts that nobody stated, and refuses nothing."""

import pytest

from pyrun.mappers.mapping import map_job
from pyrun.mappers.quota import cpu_quota
from pyrun.protocol.placement import NodeOffer
from support.maps import hosts, placement
from support.mounts import with_quota_of_one_cpu
from support.programs import shell
from support.universes import resident

V1 = "4:memory:/other\n3:cpuacct,cpu:/pod/box\n2:cpuset:/\n0::/\n"


def v1(folder, quota):
    return {f"cpu/{folder}cpu.cfs_quota_us": quota, f"cpu/{folder}cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/pod/box\n", {"pod/box/cpu.max": "max 100000"}, 0),
        ("0::/pod/box\n", {"pod/box/cpu.max": "250000 100000"}, 3),
        ("0::/pod/box\n", {"pod/box/cpu.max": "8000 1000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/a:b\n", {"a:b/cpu.max": "400000 100000"}, 4),
        (V1, v1("pod/box/", -1), 0),
        (V1, v1("pod/box/", -1) | v1("pod/", 400000), 4),
        (V1, v1("", 150000), 2),
        (V1, v1("other/", 100000), 0),
        ("", {}, 0),
    ],
)
def test_both_versions_of_cgroups_are_read(tmp_path, groups, files, cpus):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(str(tmp_path)) == cpus


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "a a b b"),
        ("-n 3", "a a b"),
        ("-n 8", "a a a a b b b b"),
        ("-H a:3,b:1", "a a a b"),
        ("-N cpu", "a a b b"),
        ("-N auto", "a a b b"),
        ("-N cpu -n 6", "a a a a b b"),
        ("-N 4", "a a a a b b b b"),
        ("--nooversubscribe -n 8", "a a a a b b b b"),
        ("--nooversubscribe", "a a b b"),
    ],
)
def test_two_nodes_of_four_cores_with_a_quota_of_two(line, expected):
    nodes = [NodeOffer(name, 4, 8, quota=2) for name in "ab"]
    assert hosts(map_job(placement(line), nodes)) == expected


def test_a_quota_of_one_cpu_gives_one_rank_and_one_thread(pyrun):
    limited = with_quota_of_one_cpu(pyrun)
    show = shell("echo $PYRUN_SIZE ${OMP_NUM_THREADS-unset}")
    assert limited.ok("--nproc-per-node", "auto", "--no-python", show).lines == ["1 1"]
    assert (
        limited.ok("-n", 2, "--nooversubscribe", "--use-hwthread-cpus", show).lines == ["2 1"] * 2
    )
    with resident(limited) as universe:
        assert pyrun.ok("--universe", universe.address, show).lines == ["1 1"]
