"""The defaults: from the policy as it was given to the rules that a job is mapped by.

A policy that contradicts itself is refused here, which the client does before any daemon starts.
"""

from pyrun.protocol.errors import UsageError
from pyrun.protocol.placement import Policy
from pyrun.protocol.record import Record
from pyrun.protocol.topology import LEVELS


class Rules(Record):
    """A policy with nothing left open."""

    policy: Policy
    map_by: str
    home: str | None  # The level that ranks are placed on; None: on whole nodes.
    cpu: str  # The level that counts as one CPU.
    bind: str | None  # A level, "listed" for a CPU list or a rank file, or None.
    demanded: bool  # The user asked for this binding, so a rank that cannot have it is refused.
    rank_by: str
    rank_level: str | None

    @property
    def width(self) -> int:
        """CPUs for each rank."""
        return self.policy.cpus_per_rank or 1

    @property
    def uses_hardware(self) -> bool:
        return bool(self.home or self.bind or self.rank_level)


def resolve(policy: Policy, small_job: bool = False) -> Rules:
    """A `small_job` has one or two ranks; it only changes the level of a default binding."""
    threads = policy.thread_cpus or policy.map_by == "hwthread"
    if policy.bind_to == "hwthread" and (policy.cpus_per_rank or 1) == 1:
        threads = True
    cpu = "hwthread" if threads else "core"
    map_by = policy.map_by or _default_mapping(policy, cpu)
    home = map_by if map_by in LEVELS else None
    bind = _binding(policy, home, cpu, small_job)
    rank_by, rank_level = _ranking(policy, map_by, home)
    demanded = bool(policy.bind_to or policy.cpus_per_rank) or bind == "listed"
    rules = Rules(policy, map_by, home, cpu, bind, demanded, rank_by, rank_level)
    _check_binding(rules)
    return rules


def _asks_for_hardware(policy: Policy) -> bool:
    return bool(policy.bind_to or policy.cpus_per_rank) or policy.map_by in LEVELS


def _default_mapping(policy: Policy, cpu: str) -> str:
    if (policy.cpus_per_rank or 1) > 1 or policy.bind_to == "none":
        return "slot"
    if policy.bind_to:
        return policy.bind_to
    # For unbound ranks, mapping by CPU is mapping by slot, which needs no topology.
    counts_objects = policy.span or policy.rank_level or policy.rank_by in ("fill", "span")
    by_cpu = policy.defaults == "openmpi" or counts_objects or policy.cpus_per_rank
    return cpu if by_cpu else "slot"


def _binding(policy: Policy, home: str | None, cpu: str, small_job: bool) -> str | None:
    if policy.bind_to == "none" or policy.pinning:
        return None
    if policy.map_by in ("pe-list", "rankfile"):
        return "listed"
    if policy.bind_to:
        return policy.bind_to
    if policy.cpus_per_rank:
        return cpu
    if policy.oversubscribe or not (policy.defaults == "openmpi" or _asks_for_hardware(policy)):
        return None
    return home or (cpu if small_job else "numa")


def _ranking(policy: Policy, map_by: str, home: str | None) -> tuple[str, str | None]:
    rank_by = policy.rank_by
    if map_by in ("seq", "rankfile"):
        return "slot", None
    if rank_by is None:
        if home and policy.span:
            rank_by = "span"
        elif policy.per_object or policy.per_device:
            rank_by = "slot"
        elif home:
            rank_by = "fill"
        else:
            rank_by = "node" if map_by == "node" else "slot"
    if rank_by in ("slot", "node"):
        return rank_by, None
    if not (policy.rank_level or home):
        raise UsageError(
            f"--rank-by {rank_by} goes through the objects that ranks are mapped to, but mapping "
            f"by {map_by} puts them on whole nodes.",
            f"Map by a level such as package, or name one: --rank-by package:{rank_by}.",
        )
    return rank_by, policy.rank_level or home


def _check_binding(rules: Rules) -> None:
    bind_to, width = rules.policy.bind_to, rules.width
    if width > 1 and rules.bind == "listed":
        raise UsageError(
            f"PE={width} and a CPU list or rank file both say which CPUs a rank gets.",
            "Keep one of them.",
        )
    to_cpus = (
        f"PE={width}" if rules.policy.cpus_per_rank else rules.policy.cpu_list and "A CPU list"
    )
    if to_cpus and bind_to not in (None, "core", "hwthread"):
        raise UsageError(
            f"{to_cpus} binds ranks to CPUs, which --bind-to {bind_to} contradicts.",
            "Leave out --bind-to.",
        )
    if width > 1 and rules.home in ("hwthread", rules.cpu):
        raise UsageError(
            f"PE={width} needs {width} CPUs in each {rules.home}, which is a single CPU.",
            f"Use --map-by slot:PE={width}.",
        )
    if rules.home and bind_to in LEVELS and LEVELS.index(bind_to) < LEVELS.index(rules.home):
        raise UsageError(
            f"A rank that is mapped to a {rules.home} cannot be bound to a {bind_to}, "
            "which is a level above it.",
            f"Use --bind-to {rules.home}, or --map-by {bind_to}.",
        )
