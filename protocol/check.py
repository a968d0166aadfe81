"""`pyrun --check`: what each host says about a job that is not launched, merged up the tree."""

from collections.abc import Iterable
from typing import Literal

from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record

INSPECT_TIME = 30.0  # Seconds for all hosts to look at their files,
CONNECT_TIME = 8.0  # and then to connect to each other.
MOST_PEERS = 63  # That each host tries. Up to one host more, every pair is tried.

Topic = Literal[
    "hosts",
    "map",
    "python",
    "directory",
    "program",
    "libraries",
    "scratch",
    "variables",
    "limits",
    "gpus",
    "network",
]
Verdict = Literal["ok", "warning", "failed"]


class Finding(Record):
    topic: Topic
    verdict: Verdict
    text: str
    remedy: str = ""
    subject: str = ""  # Which directory, program, library or peer.
    digest: str = ""  # Of the subject: hosts whose digests differ do not have the same.
    hosts: list[str] = []  # Those that found this; none if it is about the job as a whole.


class Findings(Record):
    findings: list[Finding] = []
    ports: dict[str, tuple[str, int]] = {}  # By host: where it waits for its peers, for a while.


class Check(Record):
    """Client to head. Answered with Findings."""

    spec: JobSpec


class Inspect(Record):
    """To a daemon, for itself and all below it. Answered with Findings."""

    spec: JobSpec
    map: JobMap | None  # None if the job cannot be mapped.
    hosts: str  # Folded.
    time_left: float


class Connect(Record):
    """Likewise: try the ports that Inspect has opened."""

    ports: dict[str, tuple[str, int]]
    time_left: float


def merge_findings(pieces: Iterable[Findings]) -> Findings:
    alike: dict[tuple[object, ...], Finding] = {}
    ports: dict[str, tuple[str, int]] = {}
    for piece in pieces:
        ports |= piece.ports
        for finding in piece.findings:
            key = finding.replace(hosts=None)._values()
            hosts = [*alike[key].hosts, *finding.hosts] if key in alike else finding.hosts
            alike[key] = finding.replace(hosts=list(dict.fromkeys(hosts)))
    return Findings(list(alike.values()), ports)
