"""The flags that say where ranks go, in every launcher's spelling, and what they come to."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyrun.launcher.options.flags import COMPATIBILITY, HOSTS, PLACEMENT, RANKS, SHOWING, Flag
from pyrun.mappers.options import AppPlacementOptions, PlacementOptions
from pyrun.protocol.errors import UsageError
from pyrun.protocol.placement import DEFAULTS

Given = Mapping[str, Any]  # By `Flag.key`.

# Those that `pyorted start` shares.
HOST_FLAGS = [
    Flag(
        "--hosts -H --host -hostlist -hosts-group",
        "HOSTS",
        topic=HOSTS,
        per_app=True,
        repeats=True,
        help="Run on these hosts: a,b:4,node[01-16]. A count after a colon is that host's slots.",
    ),
    Flag(
        "--hostfile --machinefile -machine -f",
        "FILE",
        topic=HOSTS,
        kind="file",
        per_app=True,
        help="Run on the hosts in FILE, with lines such as 'node1 slots=4' or 'node1:4'.",
    ),
    Flag(
        "--allocation",
        "SOURCE",
        topic=HOSTS,
        setting=True,
        help="Take the hosts from slurm, pbs, lsf, gridengine or a plug-in; none ignores them all.",
    ),
]

PLACEMENT_FLAGS = [
    Flag(
        "--np -n -c --ntasks",
        "N",
        topic=RANKS,
        kind="count",
        per_app=True,
        help="Start N ranks. By default, one for each slot.",
    ),
    Flag(
        "--per-node -N -ppn --npernode -perhost -grr --nproc-per-node --ntasks-per-node",
        "N",
        topic=RANKS,
        help="Put N ranks on each node. N may also be cpu, gpu, xpu or auto, as for torchrun.",
    ),
    Flag(
        "--nnodes --nodes",
        "N",
        topic=RANKS,
        help="Use N of the hosts, and spread the ranks over them. With MIN:MAX, use as many as "
        "there are, up to MAX, and start again whenever one is lost or comes back.",
    ),
    Flag("--oversubscribe", topic=RANKS, setting=True, help="Allow more ranks than slots."),
    Flag(
        "--nooversubscribe --no-oversubscribe",
        topic=RANKS,
        help="Refuse more ranks than slots, even on hosts whose slots are just their cores.",
    ),
    *HOST_FLAGS,
    Flag(
        "--map-by",
        "POLICY",
        topic=PLACEMENT,
        help="Place ranks by slot, node, package, numa, l3cache, core, hwthread, ppr:N:X or seq, "
        "with qualifiers such as :PE=4 and :SPAN.",
    ),
    Flag(
        "--rank-by",
        "POLICY",
        topic=PLACEMENT,
        help="Number ranks by slot, node, fill, span or LEVEL[:span|:fill].",
    ),
    Flag(
        "--bind-to",
        "LEVEL",
        topic=PLACEMENT,
        help="Bind each rank to a package, numa, l3cache, l2cache, l1cache, core or hwthread, "
        "or to none.",
    ),
    Flag(
        "--cpus-per-rank --cpus-per-proc --cpus-per-task",
        "N",
        topic=PLACEMENT,
        kind="count",
        help="Bind each rank to N CPUs of its own.",
    ),
    Flag(
        "--gpus-per-rank -gpus-per-proc --gpus-per-task",
        "N",
        topic=PLACEMENT,
        kind="count",
        help="Show each rank N GPUs of its own, the nearest to its CPUs.",
    ),
    Flag(
        "--gpus-per-node",
        "N",
        topic=PLACEMENT,
        kind="count",
        help="Reserve N GPUs on each node, and show them all to each of its ranks.",
    ),
    Flag(
        "--cpu-list --cpu-set",
        "CPUS",
        topic=PLACEMENT,
        help="Bind ranks to these logical CPUs of each node, such as 0-3,7.",
    ),
    Flag(
        "--rankfile -rf",
        "FILE",
        topic=PLACEMENT,
        kind="file",
        help="Place and bind each rank as FILE says: 'rank 0=node1 slot=0-3'.",
    ),
    Flag("--use-hwthread-cpus", topic=PLACEMENT, help="Count hardware threads as CPUs, not cores."),
    Flag(
        "--mem-bind -membind",
        "POLICY",
        topic=PLACEMENT,
        kind=("local", "none"),
        help="With local, ranks take memory only from the NUMA nodes of their CPUs.",
    ),
    Flag(
        "--defaults",
        "WHOSE",
        topic=PLACEMENT,
        kind=DEFAULTS,
        setting=True,
        help="Follow this launcher's rules: pyrun, openmpi, hydra, pals or torchrun. By "
        "default, pyrun recognises it by the options that you use.",
    ),
    Flag("--mapper", "NAME", topic=PLACEMENT, help="Use this mapper; 'pyorted info' lists them."),
    Flag("--dry-run --do-not-launch", topic=SHOWING, help="Show where the ranks would go."),
    Flag("--json", topic=SHOWING, help="With --dry-run or --check, print JSON."),
    Flag(
        "--topology",
        "SOURCE",
        topic=SHOWING,
        kind="file",
        help="Assume this hardware: an hwloc XML file, or 'package:2 core:8 pu:2'. Needs pyhwloc.",
    ),
    Flag(
        "--display-map -print-rank-map -display-devel-map",
        topic=SHOWING,
        help="Show where the ranks go, before the launch.",
    ),
    Flag("--report-bindings", topic=SHOWING, help="Show each rank's CPUs before the launch."),
    Flag("--display-allocation", topic=SHOWING, help="Show the hosts and their slots."),
    Flag(
        "--display",
        "WHAT",
        topic=COMPATIBILITY,
        repeats=True,
        help="Open MPI 5's way to show the map, bindings or allocation.",
    ),
    Flag("--pernode", topic=COMPATIBILITY, help="--map-by ppr:1:node."),
    Flag(
        "--npersocket --ntasks-per-socket",
        "N",
        topic=COMPATIBILITY,
        kind="count",
        help="--map-by ppr:N:package.",
    ),
    Flag("--byslot", topic=COMPATIBILITY, help="--map-by slot."),
    Flag("--bynode", topic=COMPATIBILITY, help="--map-by node."),
    Flag("--bycore", topic=COMPATIBILITY, help="--map-by core."),
    Flag("--bind-to-core", topic=COMPATIBILITY, help="--bind-to core."),
    Flag("--bind-to-socket", topic=COMPATIBILITY, help="--bind-to package."),
]

_MAPPINGS = {
    "pernode": "ppr:1:node",
    "npersocket": "ppr:{}:package",
    "byslot": "slot",
    "bynode": "node",
    "bycore": "core",
}
_BINDINGS = {"bind_to_core": "core", "bind_to_socket": "socket"}
_DISPLAYS = {
    "map": "display_map",
    "bind": "report_bindings",
    "bindings": "report_bindings",
    "alloc": "display_allocation",
    "allocation": "display_allocation",
}


def placement_options(
    job: Given, apps: Sequence[Given]
) -> tuple[PlacementOptions, list[AppPlacementOptions]]:
    """The arguments of `read_placement`, from the flags of the job and of each app."""
    least, most = node_counts(job["nnodes"]) if "nnodes" in job else (None, None)
    options = PlacementOptions(
        map_by=_policy(job, "map_by", _MAPPINGS),
        rank_by=job.get("rank_by"),
        bind_to=_policy(job, "bind_to", _BINDINGS),
        per_node=job.get("per_node"),
        nnodes=most,
        min_nodes=least,
        gpus_per_node=job.get("gpus_per_node"),
        cpus_per_rank=job.get("cpus_per_rank"),
        gpus_per_rank=job.get("gpus_per_rank"),
        cpu_list=job.get("cpu_list"),
        rankfile=job.get("rankfile"),
        use_hwthreads=job.get("use_hwthread_cpus", False),
        oversubscribe=_oversubscribe(job),
        mem_bind=job.get("mem_bind"),
        defaults=job.get("defaults"),
        mapper=job.get("mapper"),
        allocation=job.get("allocation"),
        topology=job.get("topology"),
        pinning=job.get("pinning"),
        fills_hosts=job.get("fills_hosts", False),
    )
    return options, [
        AppPlacementOptions(a.get("np"), a.get("hosts"), a.get("hostfile")) for a in apps
    ]


def read_showing(job: Given) -> dict[str, Any]:
    """The fields of `DisplayOptions` that these flags set."""
    keys = ("dry_run", "json", "display_map", "report_bindings", "display_allocation")
    showing = {key: True for key in keys if job.get(key)}
    for word in (word for value in job.get("display", ()) for word in value.split(",")):
        if word.lower() not in _DISPLAYS:
            raise UsageError(f"--display cannot be {word!r}.", "Give map, bindings or allocation.")
        showing[_DISPLAYS[word.lower()]] = True
    if "dry_run" in showing and "check" in job:
        raise UsageError("--check asks the hosts, and --dry-run does not.", "Give one of them.")
    if "json" in showing and "dry_run" not in showing and "check" not in job:
        raise UsageError(
            "--json prints the map of a dry run, or the findings of --check.",
            "Add --dry-run, or use --report FILE for the result of a real run.",
        )
    return showing


def _policy(job: Given, key: str, shorthands: Mapping[str, str]) -> str | None:
    """A policy flag's value, or what an older flag stands for, with the qualifiers of the first."""
    value: str | None = job.get(key)
    given_by = key
    for name in filter(job.get, shorthands):
        word = shorthands[name].format(job[name])
        if value is None or value.startswith(":"):
            value = word + (value or "")
        elif not f"{value.lower()}:".startswith(f"{word}:"):
            first, second = (f"--{each.replace('_', '-')}" for each in (given_by, name))
            raise UsageError(f"{first} and {second} contradict each other.", "Keep one of them.")
        given_by = name
    return value


def node_counts(text: str, flag: str = "--nnodes") -> tuple[int, int]:
    """The fewest and the most, from N or MIN:MAX."""
    counts = text.split(":", 1)
    if not all(each.isascii() and each.isdigit() and len(each) < 10 for each in counts):
        raise UsageError(f"{flag} cannot be {text!r}.", "Give a whole number, or MIN:MAX.")
    return int(counts[0]), int(counts[-1])


def _oversubscribe(job: Given) -> bool | None:
    if job.get("oversubscribe") and job.get("nooversubscribe"):
        raise UsageError(
            "--oversubscribe and --nooversubscribe contradict each other.", "Keep one of them."
        )
    return False if job.get("nooversubscribe") else job.get("oversubscribe") or None
