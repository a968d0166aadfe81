"""The ways in which ranks talk to their node daemon. Every rank is offered all of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from pyrun.orted.wireup.notices import Notices
from pyrun.orted.wireup.pmi.dialect import PmiDialect
from pyrun.orted.wireup.pmix.dialect import PmixDialect
from pyrun.orted.wireup.python.dialect import RankApi
from pyrun.orted.wireup.unconnected import UnconnectedWatch

if TYPE_CHECKING:
    from pyrun.orted.node.local_job import LocalJob, LocalRank


class Dialect(Protocol):
    """Made for each job on each node. It must cost next to nothing unless a rank speaks it."""

    def attach(self, rank: "LocalRank", variables: dict[str, str], /) -> int | None:
        """A rank is about to start: add to its variables.

        One dialect may return a descriptor, which it gives up: it becomes the rank's PMI_FD.
        """

    def rank_ended(self, rank: "LocalRank", /) -> None:
        """Take in the rank's last words now: its exit is judged next."""

    def close(self) -> None:
        """The job is over on every node, or the daemon has given it up."""


DIALECTS: list[Callable[["LocalJob"], Dialect]] = [
    PmiDialect,
    PmixDialect,
    RankApi,
    Notices,  # After RankApi, whose socket's name it takes.
    UnconnectedWatch,
]
