"""Mapping a command line in this process, through the real parser, as --dry-run does."""

import json
import shlex
from pathlib import Path

from pyrun.launcher.options.command_line import parse
from pyrun.mappers.machine import read_topology
from pyrun.mappers.mapping import dry_run_nodes, map_job

from .needs import need_hwloc

CONFORMANCE = Path(__file__).parents[1] / "mappers/conformance"
TWO_BY_FOUR = "package:2 [numa] l3:1 core:4 pu:1"


def cases(name):
    return [json.loads(line) for line in (CONFORMANCE / name).read_text().splitlines()]


def placement(line, env=None):
    """`line` is pyrun's arguments, with the program if there are several."""
    words = shlex.split(line) if isinstance(line, str) else list(map(str, line))
    return parse([*words, "prog"], env or {}).spec.placement


def dry_run_map(request):
    return map_job(request, dry_run_nodes(request))


def dry_map(line, env=None, topology=TWO_BY_FOUR):
    need_hwloc()
    request = placement(line, env)
    return dry_run_map(request.replace(topology=request.topology or read_topology(str(topology))))


def seats(jobmap):
    return [jobmap.seat(rank) for rank in range(jobmap.size)]


def hosts(jobmap):
    """The host of each rank, such as "a a b"."""
    return " ".join(map(jobmap.host_of, range(jobmap.size)))


def cpus(jobmap):
    return [seat.cpus and list(seat.cpus) for seat in seats(jobmap)]
