"""From the cards on the PCI bus to the devices that CUDA, ROCm or Level Zero would number.

A card may be several devices: MIG instances, AMD's partitions, Intel's tiles. A container or a
Slurm job sees every card on the bus, but has only the devices that it can open.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from glob import glob

from pyrun.mappers.textfile import kernel_text
from pyrun.protocol.record import Record
from pyrun.protocol.topology import Gpu

_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}  # In the order of preference.
_DISPLAY_CLASSES = (0x0300, 0x0380)
_3D_CLASS, _ACCELERATOR_CLASS = 0x0302, 0x1200
_AMD_CARDS = range(0x6000, 0x9000)  # Device ids. Those of the graphics in its CPUs lie outside.
_INTEL_GRAPHICS = "0000:00:02."  # Where that of its CPUs always is.
_SEES_SEVERAL_INSTANCES = 570  # NVIDIA's first driver that shows a process more than one.
_PATIENCE = 10  # Seconds, for nvidia-smi.


class Card(Record):
    address: str
    vendor: int
    device: int
    pci_class: int
    cpus: tuple[int, ...]  # The nearest.
    # What lstopo had from the vendor's library, if the card is in a topology file.
    uuids: tuple[str, ...] = ()
    tiles: int = 0

    @property
    def is_gpu(self) -> bool:
        """A server's own VGA chip is none, and Intel's accelerators are none."""
        vendor = _VENDORS.get(self.vendor)
        others = () if vendor == "intel" else (_3D_CLASS, _ACCELERATOR_CLASS)
        return bool(vendor) and self.pci_class in (*_DISPLAY_CLASSES, *others)

    @property
    def is_integrated(self) -> bool:
        if _VENDORS[self.vendor] == "amd":
            return self.pci_class in _DISPLAY_CLASSES and self.device not in _AMD_CARDS
        return self.address.startswith(_INTEL_GRAPHICS) and _VENDORS[self.vendor] == "intel"


def gpus_of(cards: Iterable[Card], root: str | None) -> tuple[Gpu, ...]:
    """`root` is where their machine's /sys, /proc and /dev are; None if it is only described.

    A program uses one vendor's devices, so only one vendor counts: that with the most.
    """
    by_vendor: dict[str, list[Card]] = {vendor: [] for vendor in _VENDORS.values()}
    for card in sorted(cards, key=lambda card: card.address):
        if card.is_gpu:
            by_vendor[_VENDORS[card.vendor]].append(card)
    found = [
        tuple(devices(by_vendor[vendor], root))
        for vendor, devices in (("nvidia", _nvidia), ("amd", _amd), ("intel", _intel))
        if by_vendor[vendor]
    ]
    return max(
        found, key=lambda gpus: (sum(not g.integrated for g in gpus), bool(gpus)), default=()
    )


def _can_open(path: str) -> bool:
    return os.access(path, os.R_OK | os.W_OK)


def _nvidia(cards: list[Card], root: str | None) -> Iterator[Gpu]:
    driver = f"{root}/proc/driver/nvidia"
    if root is None or not os.path.isdir(f"{driver}/gpus"):
        yield from (Gpu(str(n), card.cpus, aliases=card.uuids) for n, card in enumerate(cards))
        return
    ours = []
    for card in cards:
        facts = kernel_text(f"{driver}/gpus/{card.address}/information")
        minor, uuid = (facts.partition(f"{k}:")[2].split()[:1] for k in ("Minor", "GPU UUID"))
        if minor and _can_open(f"{root}/dev/nvidia{minor[0]}"):
            ours.append((card, uuid))
    instances = _mig_instances() if glob(f"{driver}/capabilities/gpu*/mig/gi*") else {}
    version = re.search(r" (\d+)\.\d+", kernel_text(f"{driver}/version"))
    alone = version is not None and int(version[1]) < _SEES_SEVERAL_INSTANCES
    for number, (card, uuid) in enumerate(ours):
        names = (str(number), *uuid)
        if not (parts := instances.get(names[-1])):
            # Beside MIG instances, a number is no sure way to name it.
            first, *others = reversed(names) if any(instances.values()) else names
            yield Gpu(first, card.cpus, aliases=tuple(others))
        for place, part in enumerate(parts or ()):  # The card's own names select its first.
            yield Gpu(part, card.cpus, aliases=() if place else names, alone=alone)


def _mig_instances() -> dict[str, list[str]]:
    """The UUIDs of those that we may use, by their card's. Only the driver's library has them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    instances: dict[str, list[str]] = {}
    of_last_card: list[str] = []
    for uuid in re.findall(r"\(UUID: (\S+)\)", listing.stdout.decode(errors="replace")):
        if uuid.startswith("MIG-"):
            of_last_card.append(uuid)
        else:
            of_last_card = instances[uuid] = []
    return instances


def _amd(cards: list[Card], root: str | None) -> Iterator[Gpu]:
    devices = [(card, card.uuids) for card in cards]
    if root is not None and os.path.isdir(f"{root}/sys/class/kfd"):
        devices = list(_rocm_agents(cards, root))
    for number, (card, uuids) in enumerate(devices):
        yield Gpu(str(number), card.cpus, "amd", uuids, card.is_integrated)


def _rocm_agents(cards: list[Card], root: str) -> Iterator[tuple[Card, tuple[str, ...]]]:
    """In the order of the driver's nodes, which ROCm keeps, and which need not be the bus's."""
    by_slot = {card.address.rpartition(".")[0]: card for card in cards}
    nodes = glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*")
    for node in sorted(nodes, key=lambda path: int(os.path.basename(path))):
        lines = map(str.split, kernel_text(f"{node}/properties").splitlines())
        facts = {name: int(value) for name, value in lines}
        bus, slot = divmod(facts.get("location_id", 0) >> 3, 32)  # Partitions differ in the rest.
        card = by_slot.get(f"{facts.get('domain', 0):04x}:{bus:02x}:{slot:02x}")
        render = f"{root}/dev/dri/renderD{facts.get('drm_render_minor')}"
        if card and facts.get("simd_count") and _can_open(render):
            yield card, (f"GPU-{serial:016x}",) if (serial := facts.get("unique_id")) else ()


def _intel(cards: list[Card], root: str | None) -> Iterator[Gpu]:
    if root is not None:
        cards = list(_intel_cards_in_use(cards, root))
    # As PyTorch counts: each tile is a device, and the CPU's graphics one only if it is alone.
    cards = sorted(cards, key=lambda card: card.is_integrated)
    tiles = [
        (card, f"{number}.{tile}")
        for number, card in enumerate(cards)
        for tile in range(1 if card.is_integrated else card.tiles or 1)
    ]
    for number, (card, name) in enumerate(tiles):
        yield Gpu(str(number), card.cpus, "intel", (name,), card.is_integrated)


def _intel_cards_in_use(cards: list[Card], root: str) -> Iterator[Card]:
    for card in cards:
        folder = f"{root}/sys/bus/pci/devices/{card.address}"
        renders = map(os.path.basename, glob(f"{folder}/drm/renderD*"))
        if any(_can_open(f"{root}/dev/dri/{name}") for name in renders):
            by_xe, by_i915 = glob(f"{folder}/tile[0-9]*"), glob(f"{folder}/drm/card*/gt/gt[0-9]*")
            yield card.replace(tiles=len(by_xe or by_i915))
