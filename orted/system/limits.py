"""The kernel's limits: those that ranks take on, and those that a daemon runs into."""

import resource

from pyrun.orted.inside.orders import MAX_DESCRIPTORS
from pyrun.protocol.errors import LimitError
from pyrun.protocol.job import JobSpec

DESCRIPTORS_PER_RANK = 3  # Those that the daemon holds,
_SPARE = 48  # and those that it needs besides.
# The others are often set low on a login host, to keep work off it, and would starve a job.
_LIMITS_FOR_ALL_HOSTS = (resource.RLIMIT_CORE, resource.RLIMIT_STACK, resource.RLIMIT_NOFILE)
FEWER_PROCESSES = "Start fewer ranks, or raise the limit on processes (ulimit -u)."


def limits_for(spec: JobSpec, callers_host: bool) -> dict[int, tuple[int, int | None]]:
    """The soft and hard limits that ranks take on. With None, the hard one stays the daemon's."""
    if callers_host:
        return dict(spec.limits)
    return {key: (spec.limits[key][0], None) for key in _LIMITS_FOR_ALL_HOSTS if key in spec.limits}


def could_start(ranks: int) -> bool:
    """If not, `check_descriptors` will refuse them, and there may be too many even to list."""
    return ranks * DESCRIPTORS_PER_RANK <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def check_descriptors(ranks: int, other_ranks: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = (
        (ranks + other_ranks) * DESCRIPTORS_PER_RANK + min(2 * MAX_DESCRIPTORS, 4 * ranks) + _SPARE
    )
    if needed > limit:
        raise LimitError(
            f"{ranks + other_ranks} ranks on one node need {needed} file descriptors, but the "
            f"hard limit is {limit}.",
            "Raise it (ulimit -Hn), or put fewer ranks on each node.",
        )


def out_of_processes() -> LimitError:
    return LimitError("pyrun's daemon cannot start another process or thread.", FEWER_PROCESSES)
