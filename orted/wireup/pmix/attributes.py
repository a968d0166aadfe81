"""What libpmix is told about a job, under the keys of the PMIx standard.

Only this node's ranks are described one by one. libpmix works out the others from the two maps.
"""

from collections.abc import Callable
from itertools import accumulate

from pyrun.orted.wireup.pmix.abi import (
    BOOL,
    DATA_ARRAY,
    INFO,
    PROC_RANK,
    STRING,
    UINT16,
    UINT32,
    Attribute,
)
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.pmix import Namespace


def job_attributes(namespace: Namespace) -> list[Attribute]:
    """What holds on every node: all that is needed of a job that has no clients here."""
    job_map = namespace.map
    sizes = job_map.app_sizes
    leaders = [0, *accumulate(sizes[:-1])]
    ranks = (",".join(map(str, job_map.ranks_on(host))) for host in job_map.hosts)
    attributes: list[Attribute] = [
        ("pmix.jobid", STRING, namespace.name),
        ("pmix.job.size", UINT32, job_map.size),
        ("pmix.max.size", UINT32, job_map.size),
        ("pmix.univ.size", UINT32, namespace.universe_size),
        ("pmix.job.napps", UINT32, len(sizes)),
        # Plain lists: PMIx 3 does not know the later versions' encodings.
        ("pmix.nmap", STRING, ",".join(job_map.hosts)),
        ("pmix.pmap", STRING, ";".join(ranks)),
        ("OMPI_APP_SIZES", STRING, " ".join(map(str, sizes))),
        ("OMPI_FIRST_RANKS", STRING, " ".join(map(str, leaders))),
    ]
    for app, (command, directory) in enumerate(namespace.programs):
        described = [
            ("pmix.appnum", UINT32, app),
            ("pmix.app.size", UINT32, sizes[app]),
            ("pmix.aldr", PROC_RANK, leaders[app]),
            ("pmix.app.argv", STRING, command),
            ("pmix.wdir", STRING, directory),
        ]
        attributes.append(("pmix.app.arr", DATA_ARRAY, (INFO, described)))
    return attributes


def local_attributes(
    namespace: Namespace,
    node: str,
    folder: str,
    first_node_rank: int,
    locality: Callable[[str], str | None],
) -> list[Attribute]:
    """The rest, for a job whose ranks here are our clients. `locality` describes a CPU set."""
    attributes: list[Attribute] = [
        ("pmix.tmpdir", STRING, folder),
        ("pmix.nsdir", STRING, job_folder(folder, namespace.job)),
        ("pmix.tdir.rmclean", BOOL, True),
    ]
    for local_rank, seat in enumerate(namespace.map.on(node)):
        described: list[Attribute] = [
            ("pmix.rank", PROC_RANK, seat.rank),  # It has to come first.
            ("pmix.appnum", UINT32, seat.app),
            ("pmix.lrank", UINT16, local_rank),
            ("pmix.nrank", UINT16, first_node_rank + local_rank),
            ("pmix.nodeid", UINT32, namespace.map.index_of(node)),
            ("pmix.hname", STRING, node),
            ("pmix.reinc", UINT32, namespace.attempt),
        ]
        if seat.cpus:
            cpuset = f"hwloc:{fold_numbers(seat.cpus)}"
            described.append(("pmix.cpuset", STRING, cpuset))
            if place := locality(cpuset):
                described.append(("pmix.locstr", STRING, place))
        attributes.append(("pmix.pdata", DATA_ARRAY, (INFO, described)))
    return attributes


def job_folder(folder: str, job: int) -> str:
    """Not by the job's name, which admits its ranks, and so must not be on show."""
    return f"{folder}/{job}"
