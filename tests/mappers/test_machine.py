import os
import sys
from pathlib import Path

import pytest

import pyrun.mappers
from pyrun.mappers import sysfs
from pyrun.mappers.machine import count_cpus, read_topology
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.topology import Gpu
from support.maps import CONFORMANCE
from support.needs import need_hwloc


@pytest.fixture(params=["all", "one"])
def allowed(request):
    before = os.sched_getaffinity(0)
    cpus = before if request.param == "all" else {max(before)}
    os.sched_setaffinity(0, cpus)
    yield cpus
    os.sched_setaffinity(0, before)


def hide_pyhwloc(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyhwloc", None)
    monkeypatch.delitem(sys.modules, "pyrun.mappers.hwloc", raising=False)
    monkeypatch.delattr(pyrun.mappers, "hwloc", raising=False)


def test_hwloc_and_sys_agree_on_the_cpus_that_we_are_allowed(allowed, monkeypatch):
    topology = read_topology()
    assert {cpu for (cpu,) in topology.hwthread} == allowed == os.sched_getaffinity(0)
    assert count_cpus() == (len(topology.core), len(allowed))
    hide_pyhwloc(monkeypatch)
    assert read_topology() == topology


def write_sys(topology, root):
    """The files that Linux would show for a topology."""

    def put(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")

    files = {"package": "topology/core_siblings_list", "core": "topology/thread_siblings_list"}
    files |= {f"l{depth}cache": f"cache/index{depth}/shared_cpu_list" for depth in (1, 2, 3)}
    for level, file in files.items():
        for each in topology.objects(level):
            for cpu in each:
                put(f"devices/system/cpu/cpu{cpu}/{file}", fold_numbers(each))
                if "cache" in level:
                    put(f"devices/system/cpu/cpu{cpu}/cache/index{level[1]}/level", level[1])
    for index, each in enumerate(topology.numa):
        put(f"devices/system/node/node{index}/cpulist", fold_numbers(each))
    for gpu in topology.gpus:
        fields = {"vendor": "0x10de", "class": "0x030200", "local_cpulist": fold_numbers(gpu.cpus)}
        for name, text in fields.items():
            put(f"bus/pci/devices/0000:0{gpu.name}:00.0/{name}", text)


FILES = [*sorted(CONFORMANCE.glob("topologies/*.xml")), Path(__file__).with_name("gpus.xml")]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_sys_gives_hwlocs_order_on_other_machines_too(file, tmp_path):
    need_hwloc()
    topology = read_topology(str(file), {})
    write_sys(topology, tmp_path / "sys")
    assert sysfs.read_machine({cpu for (cpu,) in topology.hwthread}, str(tmp_path)) == topology


def test_a_container_counts_only_the_gpus_that_it_can_open(tmp_path):
    need_hwloc()
    write_sys(read_topology(str(FILES[-1]), {}), tmp_path / "sys")
    for minor in (0, 3):
        folder = tmp_path / f"proc/driver/nvidia/gpus/0000:0{minor}:00.0"
        folder.mkdir(parents=True)
        (folder / "information").write_text(
            f"Model: \t\t A100\nGPU UUID: \t GPU-{minor}f\nDevice Minor: \t {minor}\n"
        )
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    assert sysfs.read_machine(range(4), str(tmp_path)).gpus == (
        Gpu("0", (0, 1), aliases=("GPU-3f",)),
    )


def test_a_description_without_pyhwloc_says_what_is_missing(monkeypatch):
    hide_pyhwloc(monkeypatch)
    with pytest.raises(UsageError, match=r"(?s)needs pyhwloc.*\[hwloc\]"):
        read_topology("package:2 core:2 pu:1")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("missing.xml", "cannot be read"), (__file__, "not a topology"), ("rack:2", "neither a file")],
)
def test_a_bad_source_is_refused_in_our_words_only(source, cause, capfd, caplog):
    need_hwloc()
    with pytest.raises(UsageError, match=cause):
        read_topology(source)
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize(
    "description",
    [
        "package:9999 core:9999 pu:9999",
        "core:2 pu:1(indexes=0,4000000000)",
        "numa:2(memory=1GB indexes=0,4000000000) pu:1",
    ],
)
def test_a_huge_description_is_refused_before_it_is_built(description):
    need_hwloc()
    with pytest.raises(LimitError):
        read_topology(description)


def test_a_file_with_an_infinite_cpu_set_is_refused(tmp_path):
    need_hwloc()
    text = (CONFORMANCE / "topologies/p1c4.xml").read_text()
    (tmp_path / "node.xml").write_text(text.replace("0x0000000f", "0xf...f"))
    with pytest.raises(UsageError, match="not a topology"):
        read_topology(str(tmp_path / "node.xml"))


@pytest.mark.parametrize("memory", ["[numa] l3:2 [numa]", "l3:2 [numa] [numa(memory=4000000000)]"])
def test_memory_without_cpus_of_its_own_is_no_place_for_ranks(memory):
    need_hwloc()
    topology = read_topology(f"package:2 {memory} core:2 pu:1")
    assert topology.numa == ((0, 1), (2, 3), (4, 5), (6, 7))


def test_reading_a_topology_leaves_our_variables_alone(pyrun):
    check = "import os; old = dict(os.environ); from pyrun.mappers.machine import read_topology;"
    check += "read_topology(); assert os.environ == old"
    pyrun.run(sys.executable, "-c", check, env={"HWLOC_PLUGINS_PATH": None}).expect(0)
