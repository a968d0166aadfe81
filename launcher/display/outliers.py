"""What the ranks' figures come to: who stands out, who is alike, and the classic mistakes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from pyrun.protocol.phrases import counted, ranks_on
from pyrun.protocol.usage import Crowding, RankFigures

Kind = Literal["work", "sleep", "no_cpu", "idle", "memory"]
Words = Callable[[float], str]
LABELS: dict[Kind, str] = {
    "work": "Slow",
    "sleep": "Slow",
    "no_cpu": "Slow",
    "idle": "Idle",
    "memory": "Large",
}

# To stand out, a rank must differ from the median by a factor and by an amount.
_MORE_WORK, _LESS_WORK, _SECONDS = 1.2, 0.33, 0.15
_MORE_MEMORY, _BYTES = 1.3, 32 << 20
_SHARE, _SHORTEST = 0.15, 0.5  # Of its time; and the seconds below which shares mean little.
_DEVIATIONS = 4  # Of the sampling of MPI. Chance is to name no rank among thousands.
_MOST_GROUPS = 9  # In all, though each kind of outlier has one at least.


class Outliers(NamedTuple):
    kind: Kind
    ranks: list[int]
    text: str


class Shares(NamedTuple):
    """Of a rank's time, from 0 to 1."""

    working: float
    in_mpi: float
    no_cpu: float
    asleep: float


def median(values: Iterable[float]) -> float:
    """The lower of two, so that one rank of two can stand out. `statistics` is slow to import."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def shares_of(rank: RankFigures) -> Shares | None:
    if not (times := rank.times) or not (total := times.total):
        return None
    parts = times.working, times.in_mpi, times.no_cpu, times.asleep
    return Shares(*(part / total for part in parts))


def seconds(count: float) -> str:
    if count >= 1000:
        return f"{count / 3600:,.1f} h" if count >= 36000 else f"{count / 60:.1f} min"
    return "0 s" if not count else f"{count:.{0 if count >= 100 else 1 if count >= 1 else 2}f} s"


def memory(count: float) -> str:
    for unit in "KiB", "MiB", "GiB", "TiB":
        count /= 1024
        if count < 1000 or unit == "TiB":
            break
    return f"{count:.{int(count < 10)}f} {unit}"


def find_outliers(ranks: Sequence[RankFigures], hosts: Mapping[int, str]) -> list[Outliers]:
    """A rank is named as slow or idle for one cause only."""
    found: list[Outliers] = []
    named: set[int] = set()

    def name(kind: Kind, odd: dict[int, float], words: Words, text: str) -> None:
        """`odd` has each rank's amount, which `text` has a place for."""
        if odd := {rank: odd[rank] for rank in odd if kind == "memory" or rank not in named}:
            top = max(odd, key=odd.__getitem__)
            amount = words(odd[top]) if len(odd) == 1 else f"up to {words(odd[top])} (rank {top})"
            who = ranks_on(odd, {hosts[rank] for rank in odd})
            found.append(Outliers(kind, sorted(odd), f"{who} {text.format(amount)}"))
            named.update(odd)

    if len(ranks) < 2:
        return []
    works, noise = {rank.rank: rank.work for rank in ranks}, _noise(ranks)
    work = median(works.values())
    odd = {
        rank: each for rank, each in works.items() if each > max(work * _MORE_WORK, work + noise)
    }
    name("work", odd, seconds, f"worked for {{}}, {_beside(works, seconds)}.")
    odd = {
        rank: each for rank, each in works.items() if each < min(work * _LESS_WORK, work - noise)
    }
    name("idle", odd, seconds, f"worked for {{}}, the median rank for {seconds(work)}.")

    lasting = (rank for rank in ranks if rank.times and rank.times.total > _SHORTEST)
    if shares := {rank.rank: each for rank in lasting if (each := shares_of(rank))}:
        usual = Shares(*map(median, zip(*shares.values(), strict=True)))
        # Sleep is no sign by itself: that is how ranks wait, unless their MPI library spins.
        spinning = -median(-each.in_mpi - each.no_cpu for each in shares.values())  # The higher.
        odd = {
            rank: each.asleep
            for rank, each in shares.items()
            if each.asleep > usual.asleep + _SHARE and each.in_mpi + each.no_cpu < spinning - _SHARE
        }
        if any(each.in_mpi for each in shares.values()):
            text = "slept for {} of the time, while others waited in MPI."
            name("sleep", odd, _percent, f"{text} Look for input and output, or a sleep.")
        odd = {r: each.no_cpu for r, each in shares.items() if each.no_cpu > usual.no_cpu + _SHARE}
        text = f"waited for a CPU for {{}} of the time, the median rank for {usual.no_cpu:.0%}."
        name("no_cpu", odd, _percent, f"{text} See what else runs on its CPUs.")

    peaks: dict[int, float] = {rank.rank: rank.peak_memory for rank in ranks}
    peak = median(peaks.values())
    odd = {r: each for r, each in peaks.items() if each > max(peak * _MORE_MEMORY, peak + _BYTES)}
    name("memory", odd, memory, f"took {{}}, {_beside(peaks, memory)}.")
    return found


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _beside(amounts: dict[int, float], words: Words) -> str:
    """The largest, in terms of the median."""
    usual = median(amounts.values())
    ratio = max(amounts.values()) / usual if usual else math.inf
    if ratio >= 100:
        return f"against a median of {words(usual)}"
    return f"{ratio:.{int(ratio < 10)}f} times the median of {words(usual)}"


def _noise(ranks: Sequence[RankFigures]) -> float:
    """By how many seconds of work ranks may differ for no reason."""
    variance = median(
        rank.work * (rank.cpu - rank.work) / rank.cpu * rank.mpi_period if rank.cpu else 0.0
        for rank in ranks
    )
    return max(_SECONDS, _DEVIATIONS * math.sqrt(variance))


def fold_alike(ranks: Sequence[RankFigures], outliers: list[Outliers]) -> list[list[RankFigures]]:
    """A few groups, in the order of their first ranks. Outliers are never mixed with others."""
    kinds: dict[int, list[Kind]] = {}
    for each in outliers:
        for number in each.ranks:
            kinds.setdefault(number, []).append(each.kind)
    classes: dict[tuple[Kind, ...], list[RankFigures]] = {}
    for rank in ranks:
        classes.setdefault(tuple(kinds.get(rank.rank, ())), []).append(rank)
    noise, most = _noise(ranks), max(_MOST_GROUPS // max(len(classes), 2), 1)
    groups = [group for members in classes.values() for group in _split(members, most, noise)]
    return sorted(groups, key=lambda group: min(rank.rank for rank in group))


def _split(
    ranks: list[RankFigures], most: int, noise: float, slack: float = 1.0
) -> list[list[RankFigures]]:
    def alike(one: RankFigures, other: RankFigures) -> bool:
        pairs = zip(shares_of(one) or (), shares_of(other) or (), strict=False)
        return (
            math.isclose(one.work, other.work, rel_tol=0.15 * slack, abs_tol=noise * slack)
            and math.isclose(one.cpu, other.cpu, rel_tol=0.25 * slack, abs_tol=_SECONDS * slack)
            and math.isclose(
                one.peak_memory, other.peak_memory, rel_tol=0.2 * slack, abs_tol=_BYTES / 2 * slack
            )
            and all(abs(mine - theirs) <= _SHARE * slack for mine, theirs in pairs)
        )

    # The first group forms around the median rank, and so is the largest.
    groups = [[(ordered := sorted(ranks, key=lambda rank: rank.work)).pop(len(ranks) // 2)]]
    for rank in ordered:
        if group := next((group for group in groups if alike(group[0], rank)), None):
            group.append(rank)
        elif len(groups) < most:
            groups.append([rank])
        else:
            return _split(ranks, most, noise, slack * 1.5)
    return groups


def crowding_warnings(crowdings: Iterable[tuple[str, Crowding]]) -> list[str]:
    """Each with its host. The same mistake in many places is told once."""
    places: dict[tuple[int, int, int, bool, int], tuple[list[int], list[str]]] = {}
    for host, each in crowdings:
        key = len(each.ranks), each.threads, each.cpus, each.one_core, each.node_cpus
        ranks, hosts = places.setdefault(key, ([], []))
        ranks += each.ranks
        hosts.append(host)
    warnings: dict[str, tuple[list[int], list[str]]] = {}
    for key, (ranks, hosts) in places.items():
        all_ranks, all_hosts = warnings.setdefault(_mistake(*key), ([], []))
        all_ranks += ranks
        all_hosts += hosts
    return [f"{ranks_on(set(ranks), hosts)}: {text}" for text, (ranks, hosts) in warnings.items()]


def _mistake(ranks: int, threads: int, cpus: int, one_core: bool, node_cpus: int) -> str:
    bound = cpus < node_cpus
    room = "one core" if one_core else counted(cpus, "CPU")
    room = room if bound else f"a host's {counted(cpus, 'CPU')}"
    if threads <= ranks:
        fact = f"{ranks} busy ranks shared {room}"
        remedy = "See --report-bindings." if bound else "Start fewer ranks on each host."
    elif ranks == 1 and bound:
        fact = f"a rank's {threads} busy threads shared {room}"
        remedy = (
            f"Give it more with --cpus-per-rank {threads} or --bind-to none, "
            f"or set OMP_NUM_THREADS={cpus}."
        )
    else:
        fact = f"more threads than CPUs: {threads} busy threads shared {room}"
        remedy = f"Start fewer, as with OMP_NUM_THREADS={max(cpus // ranks, 1)}."
    return f"{fact}. {remedy}"
