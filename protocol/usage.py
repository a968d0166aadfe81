"""What a job's ranks have used, for --summary, --report, --profile-to and `pyorted top --ranks`.

A rank's figures include all the processes below it. Times are in seconds, and memory in bytes.
"""

from pyrun.protocol.record import Record


class Times(Record):
    """How a rank's time on the clock was spent. Together, the four are all of it."""

    working: float = 0.0  # On a CPU, outside MPI.
    in_mpi: float = 0.0  # Its main thread was on a CPU in the MPI library, which spins to wait.
    no_cpu: float = 0.0  # It could have run, but its CPUs were taken.
    asleep: float = 0.0

    @property
    def total(self) -> float:
        return self.working + self.in_mpi + self.no_cpu + self.asleep


class RankFigures(Record):
    rank: int
    cpu: float  # That in MPI too.
    memory: int  # At the last sample.
    peak_memory: int
    times: Times | None  # None if it ended before the first sample.
    mpi_period: float = 0.0  # Between the samples behind `in_mpi`; 0 if there were none to take.

    @property
    def work(self) -> float:
        """CPU time outside MPI."""
        return max(self.cpu - (self.times.in_mpi if self.times else 0), 0)


class Crowding(Record):
    """More busy threads than the CPUs that they may run on."""

    ranks: list[int]
    threads: int  # Of all these ranks together.
    cpus: int
    one_core: bool
    node_cpus: int  # All that the job could have used there.


class Point(Record):
    """A node's ranks at one moment."""

    time: float  # On the head's clock.
    cpu: float  # So far.
    in_mpi: float  # Likewise.
    memory: int  # The most since the last point.
    largest: int  # Likewise, of any one rank.


class NodeFigures(Record):
    ranks: list[RankFigures]
    points: list[Point]
    crowdings: list[Crowding]  # Those that lasted.
    blind: str  # Why time in MPI could not be told from work, if that is so.
    cost: float  # The CPU time that the sampling took.


class RankProfile(Record):
    """The stacks of one rank's Python processes. It travels as the rank's stream tree.PROFILE."""

    frames: list[tuple[str, str, int]]  # Function, file and line.
    main: list[tuple[list[int], float]]  # Of the topmost processes' main threads, with their times.
    others: list[tuple[list[int], float]]  # Frames are indexes, the outermost first.
