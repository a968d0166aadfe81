"""Calls that concern whole jobs."""

from pyrun.protocol.job import App
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record


class Spawn(Record):
    """Rank to head: start a child job at once. Answered by Spawned, when its ranks have started.

    The child inherits all that the apps do not say. An app with an empty `cwd` gets that of its
    parent's first app, and a relative one is taken from there.
    """

    apps: list[App]
    counts: list[int]
    hosts: list[list[str]] = []  # For each app, where it may run; none is anywhere.
    preput: dict[str, str] = {}


class Spawned(Record):
    job: int
    name: str
    map: JobMap


class ReservePort(Record):
    """Head to rank 0's node: keep a port free until this job is forgotten. Answered by Port."""

    job: int


class Port(Record):
    number: int


class ReleasePort(Record):
    """For a job that is not launched after all."""

    job: int
