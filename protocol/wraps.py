"""A command that runs around some of a job's ranks, as valgrind does."""

from pyrun.protocol.errors import UsageError
from pyrun.protocol.record import Record


class Wrap(Record):
    argv: list[str]  # With {rank} and the like, which the rank's node fills in.
    ranks: list[tuple[int, int]] = []  # The first and last of each range; none is all.

    def covers(self, rank: int) -> bool:
        return not self.ranks or any(low <= rank <= high for low, high in self.ranks)

    def check(self, size: int) -> None:
        """A range may reach past the job's last rank, but must not begin there."""
        for low in (low for low, _ in self.ranks if low >= size):
            raise UsageError(
                f"--wrap names rank {low}, but the job's last is rank {size - 1}.",
                "Ranks are numbered from 0, across all programs.",
            )
