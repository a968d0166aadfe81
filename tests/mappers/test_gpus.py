"""GPUs are counted as their vendors' runtimes count them, on made-up /sys, /proc and /dev."""

import os
from pathlib import Path

import pytest

from pyrun.mappers import sysfs
from pyrun.mappers.gpu_lists import with_listed_gpus
from pyrun.mappers.machine import read_topology
from pyrun.mappers.mapping import map_job
from pyrun.orted.node.gpus import for_rank
from pyrun.protocol.errors import MappingError
from pyrun.protocol.placement import NodeOffer
from support.maps import placement, seats
from support.needs import need_hwloc
from support.programs import script

CUDA, ROCR, HIP = (f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "ROCR", "HIP"))
ZE, COMPOSITE = "ZE_AFFINITY_MASK", {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
A100, MI300X, MAX_1550 = "10de:20b0:0302", "1002:74a1:1200", "8086:0bd5:0380"
RAPHAEL, IRIS = "1002:164e:0300", "8086:46a6:0300"  # The graphics in two CPUs.
CORES = 16


class Machine:
    def __init__(self, root):
        self.root = root

    def put(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def card(self, address, kind):
        vendor, device, pci_class = kind.split(":")
        for name, text in {"vendor": vendor, "device": device, "class": f"{pci_class}00"}.items():
            self.put(f"sys/bus/pci/devices/{address}/{name}", f"0x{text}")
        self.put(f"sys/bus/pci/devices/{address}/local_cpulist", int(address[5:7], 16))

    def nvidia(self, count):
        for minor in range(count):
            self.card(address := f"0000:0{minor + 1}:00.0", A100)
            facts = f"GPU UUID: \t GPU-a{minor}f\nDevice Minor: \t {minor}"
            self.put(f"proc/driver/nvidia/gpus/{address}/information", facts)
            self.put(f"dev/nvidia{minor}")

    def amd(self, node, bus, kind=MI300X, partition=0, ours=True):
        self.card(f"0000:{bus:02x}:00.0", kind)
        facts = f"simd_count 152\nlocation_id {bus << 8 | partition}\ndomain 0\n"
        facts += f"drm_render_minor {128 + node}\nunique_id {0xBEE0 + node}"
        self.put(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", facts)
        self.put("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\nlocation_id 0")
        if ours:
            self.put(f"dev/dri/renderD{128 + node}")

    def intel(self, number, address, kind=MAX_1550, tiles="drm/card0/gt/gt"):
        self.card(address, kind)
        for name in f"drm/renderD{128 + number}/dev", f"{tiles}0/id", f"{tiles}1/id":
            self.put(f"sys/bus/pci/devices/{address}/{name}")
        self.put(f"dev/dri/renderD{128 + number}")

    def read(self, env={}):  # noqa: B006
        return with_listed_gpus(sysfs.read_machine(range(CORES), str(self.root)), env)

    def ranks(self, line, env={}, variable=CUDA):  # noqa: B006
        """Each rank's list. It is the same whether or not the daemon has the caller's variables."""
        outcomes = []
        for daemons in env, {}:
            topology = self.read(daemons)
            offer = NodeOffer("a", CORES, CORES, None, topology, hostname=os.uname().nodename)
            outcomes.append(
                [
                    for_rank(seat.gpus, topology.gpus, daemons, env)[variable] if seat.gpus else ""
                    for seat in seats(map_job(placement(line, env), [offer]))
                ]
            )
        assert outcomes[0] == outcomes[1]
        return outcomes[0]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("listed", "count"),
    [
        *(("", 0), ("-1", 0), ("NoDevFiles", 0), ("0,1,0", 0), ("9,0", 0), ("GPU-a", 0)),
        *(("3, 1", 2), ("1gpu,+2", 2), ("0,-1,2", 1), ("0,4,2", 1), ("01,", 1)),
        *(("GPU-a1,GPU-a3f", 2), ("GPU-a1,GPU-b,GPU-a2", 1), ("GPU-a1,2", 1), ("2,GPU-a1", 1)),
    ],
)
def test_cudas_list(machine, listed, count):
    machine.nvidia(4)
    assert len(machine.read({CUDA: listed}).gpus) == count
    assert len(machine.ranks("-N auto", {CUDA: listed})) == (count or CORES)


def test_a_repeated_entry_is_named_as_the_cause(machine):
    machine.nvidia(2)
    with pytest.raises(MappingError, match="=0,0 repeats an entry"):
        machine.ranks("-N gpu", {CUDA: "0,0"})


def test_another_vendors_list_hides_nothing(machine):
    machine.nvidia(2)
    assert machine.ranks("--gpus-per-rank 1", {ROCR: "", ZE: "0"}) == ["0", "1"]


def test_a_cpus_graphics_does_not_count_beside_cards(machine):
    machine.nvidia(2)
    machine.amd(1, 9, RAPHAEL)
    machine.intel(5, "0000:00:02.0", IRIS)
    assert machine.ranks("--gpus-per-rank 1") == ["0", "1"]


def test_nor_in_a_topology_file(tmp_path):
    need_hwloc()
    text = Path(__file__).with_name("gpus.xml").read_text()
    (tmp_path / "node.xml").write_text(text.replace("1a03:2000", "1002:164e"))
    assert [gpu.vendor for gpu in read_topology(f"{tmp_path}/node.xml", {}).gpus] == ["nvidia"] * 4


def test_rocm_numbers_a_cpus_graphics_but_a_job_gets_it_only_by_name(machine):
    machine.amd(1, 9, RAPHAEL)
    machine.amd(2, 3)
    assert machine.ranks("--gpus-per-rank 1", variable=ROCR) == ["1"]
    assert machine.ranks("--gpus-per-rank 1", {ROCR: "0"}, ROCR) == ["0"]


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_a_cpus_graphics_that_is_alone_serves_only_a_job_that_must_have_a_gpu(machine, vendor):
    machine.amd(1, 9, RAPHAEL) if vendor == "amd" else machine.intel(0, "0000:00:02.0", IRIS)
    assert (len(machine.ranks("-N auto")), len(machine.ranks("-N gpu"))) == (CORES, 1)


def test_amds_devices_are_the_drivers_nodes_that_we_can_open(machine):
    machine.amd(2, 7)
    machine.amd(3, 7, partition=1)
    machine.amd(4, 5, ours=False)
    machine.amd(10, 3)
    assert [gpu.cpus for gpu in machine.read().gpus] == [(7,), (7,), (3,)]
    assert [gpu.cpus for gpu in machine.read({ROCR: "GPU-000000000000beea,0"}).gpus] == [(3,), (7,)]
    assert len(machine.ranks("-N gpu", {ROCR: "0,2", HIP: "1"})) == 1


@pytest.mark.parametrize(
    ("env", "masks"),
    [
        ({}, "0 1 2 3"),
        ({ZE: ""}, "0 1 2 3"),
        ({ZE: "3,9,1,3", CUDA: ""}, "3 1"),
        (COMPOSITE, "0 1"),
        (COMPOSITE | {ZE: "1"}, "1"),
        (COMPOSITE | {ZE: "0.1,1.0"}, "0.1 1.0"),
    ],
)
def test_intels_tiles(machine, env, masks):
    machine.intel(0, "0000:03:00.0")
    machine.intel(1, "0000:04:00.0", tiles="tile")
    assert machine.ranks("--gpus-per-rank 1", env, ZE) == masks.split()
    assert len(machine.ranks("-N xpu", env)) == len(masks.split())


LISTING = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a0f)
  MIG 3g.20gb     Device  0: (UUID: MIG-c0)
  MIG 3g.20gb     Device  1: (UUID: MIG-c1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-a1f)
"""


@pytest.mark.parametrize(("driver", "seen_together"), [("535.104.05", 1), ("570.86.15", 3)])
def test_each_mig_instance_is_a_device(machine, monkeypatch, driver, seen_together):
    machine.nvidia(2)
    machine.put("proc/driver/nvidia/capabilities/gpu0/mig/gi1/access")
    machine.put("proc/driver/nvidia/version", f"NVRM version: x86_64 Kernel Module  {driver}  Sat")
    script(machine.root / "nvidia-smi", f"printf '{LISTING}'")
    monkeypatch.setenv("PATH", str(machine.root), prepend=":")
    assert machine.ranks("--gpus-per-rank 1") == ["MIG-c0", "MIG-c1", "GPU-a1f"]
    assert machine.ranks("--gpus-per-rank 1", {CUDA: "MIG-c1"}) == ["MIG-c1"]
    assert [gpu.cpus for gpu in machine.read({CUDA: "MIG-c1"}).gpus] == [(1,)]
    assert len(machine.ranks("-N gpu")) == seen_together
