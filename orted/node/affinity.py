"""Keeping ranks to the CPUs that their caller may use, as after `taskset`.

A daemon that the caller started has inherited them. A resident one has not, and its head books
cores without knowing of them. So a bound rank never moves to a core that was not booked for it.
"""

from collections.abc import Collection

from pyrun.protocol.jobmap import Seat

OUTSIDE_CALLERS_CPUS = (
    "Some ranks ran outside the CPUs that pyrun was confined to (taskset), since the universe gave "
    "them none of those. Choose their cores with --cpu-set, or use --bind-to none."
)


def confine(
    seats: list[Seat], callers: Collection[int], daemons: set[int]
) -> tuple[list[Seat], set[int], bool]:
    """The seats, the CPUs that are left to them, and whether all could be confined."""
    allowed = daemons.intersection(callers)
    if allowed == daemons or not allowed:
        return seats, daemons, bool(allowed)
    masks = [tuple(sorted(allowed.intersection(seat.cpus or allowed))) for seat in seats]
    seats = [seat.replace(cpus=mask or seat.cpus) for seat, mask in zip(seats, masks, strict=True)]
    return seats, allowed, all(masks)
