"""Calls that concern whole jobs."""

from pyrun.protocol.job import App, JobSpec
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
    keys: list[dict[str, str]] = []  # From MPI, in place of `hosts`: each app's info keys.
    as_hydra: bool = False  # Ranks are dealt round the hosts, and any new host is added.


class Spawned(Record):
    job: int
    name: str
    map: JobMap


class ReservePort(Record):
    """Head to rank 0's node: keep ports free until this job is forgotten. Answered by Port."""

    job: int
    wanted: int = 0  # For PyTorch, if it is free.
    address: str = ""  # A name or an address: is it the node's?


class Port(Record):
    number: int = 0
    jax: int = 0
    has_address: bool = False


def wants_ports(spec: JobSpec) -> bool:
    return "torch" not in spec.no_env or {"jax", "ompi"}.isdisjoint(spec.no_env)


class ReleasePort(Record):
    """For a job that is not launched after all."""

    job: int
