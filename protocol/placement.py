"""What the user and the scheduler said about where ranks go."""

from pyrun.protocol.record import Record


class Placement(Record):
    counts: list[int | None] = []
