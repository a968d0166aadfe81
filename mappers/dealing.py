"""The two ways to share ranks among hosts, as arithmetic: the cost follows hosts, not ranks."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

# What a host takes in each round: always the same, or these numbers and then nothing.
Pace = int | tuple[int, ...]


def fill(count: int, limits: Sequence[int]) -> list[int]:
    """Fill each host, then the next."""
    counts = []
    for limit in limits:
        counts.append(min(limit, count))
        count -= counts[-1]
    return counts


def deal(count: int, limits: Sequence[int], paces: Sequence[Pace]) -> list[int]:
    """Go round the hosts, passing over those that are full."""
    hosts = list(zip(limits, paces, strict=True))
    kinds = Counter(hosts)

    def after(rounds: int) -> dict[tuple[int, Pace], int]:
        return {
            (limit, pace): min(
                limit, rounds * pace if isinstance(pace, int) else sum(pace[:rounds])
            )
            for limit, pace in kinds
        }

    def total(rounds: int) -> int:
        return sum(kinds[kind] * taken for kind, taken in after(rounds).items())

    last_round = bisect_left(range(count + 1), count, lo=1, key=total)
    before, through = after(last_round - 1), after(last_round)
    extra = fill(count - total(last_round - 1), [through[host] - before[host] for host in hosts])
    return [before[host] + more for host, more in zip(hosts, extra, strict=True)]
