"""Showing a map: as a picture of each kind of node, as a line for each rank, and as JSON.

    node[01-16]: 2 ranks each; node01 has ranks 0-1
     package 0 core  0  1  2  3
               rank [0   ][1   ]

A box covers the cores that its ranks may run on. Numbers are logical, as in a rank file.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby, islice, repeat

from pyrun.launcher.display.messages import write_stream
from pyrun.mappers.hosts import brief
from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.hostlist import expand_numbers, fold_numbers
from pyrun.protocol.jobmap import JobMap, Seat
from pyrun.protocol.phrases import counted
from pyrun.protocol.placement import Placement
from pyrun.protocol.topology import Topology

Topologies = Mapping[str, Topology]

_PICTURE_LINES = 24  # After these, a kind of node gets one line,
_ALL_LINES = 36  # and after these, the rest get one together.
_ROWS_OF_CORES = 12  # In one picture; a larger node is drawn without its middle.
_WIDEST_CELL = 12
_LINES_IN_A_WRITE = 1024
_REMEMBERED = 4096


def show_map(jobmap: JobMap, topologies: Topologies, stream: int, style: str) -> None:
    """Draw each kind of node once. One whose topology is not known gets only its heading."""
    width = max(40, shutil.get_terminal_size().columns)
    size, nodes = counted(jobmap.size, "rank"), counted(len(jobmap.hosts), "node")
    lines = [f"{size} on {nodes}, in the style of {style}"]
    if len(jobmap.app_sizes) > 1:
        ends = list(accumulate(jobmap.app_sizes))
        for app, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            span = f"ranks {first}-{end - 1}" if end - first > 1 else f"rank {first}"
            lines.append(f" app {app}: {span}")
    kinds = _kinds(jobmap, topologies)
    for index, hosts in enumerate(kinds):
        if len(lines) >= _ALL_LINES and index < len(kinds) - 1:
            more = counted(sum(map(len, kinds[index:])), "more node")
            lines.append(f"... and {more}; --dry-run --json lists every rank.")
            break
        heading = _heading(jobmap, hosts, width)
        topology = topologies.get(hosts[0])
        if topology and len(lines) < _PICTURE_LINES:
            lines += "", heading, *_picture(jobmap.on(hosts[0]), topology, width)
        else:
            lines += ["", heading] if index == 0 or lines[-1].startswith(" ") else [heading]
    write_lines(lines, stream)


def _kinds(jobmap: JobMap, topologies: Topologies) -> list[list[str]]:
    """The hosts, with those that look alike together."""
    shapes: dict[Topology | None, int] = {}
    numbers: dict[int, int] = {}  # By identity first: thousands of nodes share a few topologies.
    kinds: dict[object, list[str]] = {}
    for host in jobmap.hosts:
        topology = topologies.get(host)
        if id(topology) not in numbers:
            numbers[id(topology)] = shapes.setdefault(topology, len(shapes))
        several = len(jobmap.app_sizes) > 1
        apps = tuple(map(jobmap.app_of, jobmap.ranks_on(host))) if several else ()
        kinds.setdefault((id(jobmap.layout_of(host)), numbers[id(topology)], apps), []).append(host)
    return list(kinds.values())


def _heading(jobmap: JobMap, hosts: list[str], width: int) -> str:
    layout = jobmap.layout_of(hosts[0])
    unbound = "" if layout.cpus else ", not bound"
    noun = "rank" if layout.count == 1 else "ranks"
    if len(hosts) == 1:
        start, end = f"{hosts[0]}: {noun} ", unbound
    else:
        names = _shortened(brief(hosts), width // 3)
        each = f"{counted(layout.count, 'rank')} each{unbound}"
        start, end = f"{names}: {each}; {hosts[0]} has {noun} ", ""
    ranks = fold_numbers(jobmap.ranks_on(hosts[0]))
    return start + _shortened(ranks, max(12, width - len(start + end))) + end


def _picture(seats: list[Seat], topology: Topology, width: int) -> Iterator[str]:
    on_core = _ranks_by_core(seats, topology)
    packages = [topology.overlapped("core", package) for package in topology.package]
    margin = len(f" package {max(1, len(packages)) - 1} rank ")
    for number, cores in enumerate(packages or [list(range(len(topology.core)))]):
        title = f" package {number}" if packages else ""
        rows = list(_rows(cores, on_core, len(topology.core), width - margin))
        shown = max(2, _ROWS_OF_CORES // max(1, len(packages)))
        for index, (top, bottom) in enumerate(rows):
            if shown - 1 <= index < len(rows) - 1:
                if index == shown - 1:
                    yield f"{'...':>{margin - 1}}"
                continue
            yield f"{title:<{margin - 5}}core {top}".rstrip()
            yield f"{'rank ':>{margin}}{bottom}".rstrip()
            title = ""
    if seats[0].gpus and len(seats) > 1 and seats[0].gpus == seats[1].gpus:
        yield f" GPUs of all ranks: {_gpu_names(seats[0].gpus, topology)}"
    elif seats[0].gpus:
        given = (f"rank {seat.rank}: {_gpu_names(seat.gpus, topology)}" for seat in seats)
        yield from _wrapped(" GPUs ", list(given), width)


def _ranks_by_core(seats: list[Seat], topology: Topology) -> list[str]:
    if seats[0].cpus is None:
        return [fold_numbers(seat.rank for seat in seats)] * len(topology.core)
    core_of = {cpu: index for index, core in enumerate(topology.core) for cpu in core}
    ranks: list[list[int]] = [[] for _ in topology.core]
    for seat in seats:
        for core in {core_of[cpu] for cpu in seat.cpus or () if cpu in core_of}:
            ranks[core].append(seat.rank)
    return list(map(fold_numbers, ranks))


def _rows(
    cores: list[int], on_core: list[str], core_count: int, room: int
) -> Iterator[tuple[str, str]]:
    """A package as pairs of lines: the cores' numbers, and the boxes below them."""
    boxes = [(label, len(list(same))) for label, same in groupby(on_core)]
    needed = max(-(-(len(label) + 2) // span) for label, span in boxes)
    cell = max(3, len(str(core_count - 1)) + 1, min(needed, _WIDEST_CELL))
    per_row = max(1, room // cell)
    if len(cores) > per_row > 4:
        per_row -= per_row % 4  # Caches and NUMA nodes then tend to line up.
    for start in range(0, len(cores), per_row):
        row = cores[start : start + per_row]
        bottom = ""
        for label, same in groupby(on_core[core] for core in row):
            span = len(list(same))
            inside = cell * span - 2
            bottom += (
                f"[{_shortened(label, inside):<{inside}}]" if label else f"{' .':<{cell}}" * span
            )
        yield "".join(f" {core:<{cell - 1}}" for core in row), bottom


def _wrapped(title: str, items: list[str], width: int) -> Iterator[str]:
    cell = max(map(len, items)) + 3
    per_row = max(1, (width - len(title)) // cell)
    for start in range(0, len(items), per_row):
        row = "".join(item.ljust(cell) for item in items[start : start + per_row])
        yield (title if start == 0 else " " * len(title)) + row.rstrip()


def _shortened(text: str, room: int) -> str:
    """Cut at a comma, so that no number is shown in part."""
    if len(text) <= room:
        return text
    return (text[: max(0, room - 3)].rpartition(",")[0] + ",...").lstrip(",")[:room]


def _gpu_names(gpus: Sequence[int], topology: Topology | None) -> str:
    return ",".join(topology.gpus[index].name if topology else str(index) for index in gpus)


def show_bindings(jobmap: JobMap, topologies: Topologies, stream: int) -> None:
    """A line for each rank. CPUs are the operating system's numbers, as taskset shows them."""
    write_lines(_binding_lines(jobmap, topologies), stream)


def _binding_lines(jobmap: JobMap, topologies: Topologies) -> Iterator[str]:
    described: dict[tuple[int, str | None, str | None], str] = {}
    for rank, (host, cpus, gpus) in enumerate(_in_rank_order(jobmap)):
        topology = topologies.get(host)
        if (key := (id(topology), cpus, gpus)) not in described:
            text = _binding(None if cpus is None else tuple(expand_numbers(cpus)), topology)
            if indexes := expand_numbers(gpus or ""):
                text += f", GPU{'s' * (len(indexes) > 1)} {_gpu_names(indexes, topology)}"
            described[key] = text
        yield f"rank {rank} on {host} {described[key]}"


def _binding(cpus: tuple[int, ...] | None, topology: Topology | None) -> str:
    if cpus is None:
        return "is not bound"
    text = f"is bound to {_listed('CPU', cpus)}"
    if topology is None:
        return text
    parts = (_listed(level, topology.overlapped(level, cpus)) for level in ("package", "core"))
    return f"{text} ({', '.join(filter(None, parts))})"


def _listed(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {fold_numbers(numbers)}" if numbers else ""


def show_allocation(placement: Placement, jobmap: JobMap, stream: int) -> None:
    """The job's hosts with their slots, and how many ranks each gets."""
    slots = {host.name: host.slots for host in universe_hosts(placement)}
    kinds: dict[tuple[int | None, int], list[str]] = {}
    for name in slots or jobmap.hosts:
        kinds.setdefault((slots.get(name), jobmap.count_on(name)), []).append(name)
    lists = [placement.granted, *(app.hosts for app in placement.apps)]
    origins = " and ".join(dict.fromkeys(each.origin for each in lists if each and each.origin))
    lines = [counted(len(slots or jobmap.hosts), "host") + (f", from {origins}" if origins else "")]
    for (count, ranks), names in kinds.items():
        stated = "slots not stated" if count is None else counted(count, "slot")
        each = " each" * (len(names) > 1)
        lines.append(f"  {brief(names)}: {stated}, {counted(ranks, 'rank')}{each}")
    write_lines(lines, stream)


def map_as_json(jobmap: JobMap, style: str) -> Iterator[str]:
    """One line for each rank. `gpus` is there if the job has any."""
    hosts = json.dumps(jobmap.hosts)
    yield f'{{"size": {jobmap.size}, "style": "{style}", "hosts": {hosts}, "ranks": ['
    listed, last = lru_cache(_REMEMBERED)(lambda text: str(expand_numbers(text))), jobmap.size - 1
    quoted = lru_cache(_REMEMBERED)(json.dumps)
    for rank, (host, cpus, gpus) in enumerate(_in_rank_order(jobmap)):
        row = f'  {{"rank": {rank}, "host": {quoted(host)}, "app": {jobmap.app_of(rank)}, "cpus": '
        row += "null" if cpus is None else listed(cpus)
        row += "" if gpus is None else f', "gpus": {listed(gpus)}'
        yield row + ("}" if rank == last else "},")
    yield "]}"


def _in_rank_order(jobmap: JobMap) -> Iterator[tuple[str, str | None, str | None]]:
    """Each rank's host, and its CPUs and GPUs as folded numbers, without unfolding the map."""
    hosts = jobmap.hosts
    layouts, placed = list(map(jobmap.layout_of, hosts)), [0] * len(hosts)
    for rounds, numbers in jobmap.sweeps:
        legs = list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))
        for first, count, width in chain.from_iterable(repeat(legs, rounds)):
            for node in range(first, first + count):
                cpus, gpus = layouts[node].cpus, layouts[node].gpus
                for local in range(placed[node], placed[node] + width):
                    yield hosts[node], cpus[local] if cpus else None, gpus[local] if gpus else None
                placed[node] += width


def write_lines(lines: Iterable[str], stream: int) -> None:
    rest = iter(lines)
    while some := list(islice(rest, _LINES_IN_A_WRITE)):
        write_stream(stream, "\n".join(some) + "\n")
