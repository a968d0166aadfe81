"""The info keys of MPI_Comm_spawn that are a launcher's business, under one set of names."""

from collections.abc import Mapping

# Each key, with the attribute into which Open MPI turns it. MPICH passes keys on as they are.
_ATTRIBUTES = {
    "host": "pmix.host",
    "hostfile": "pmix.hostfile",
    "add-host": "pmix.addhost",
    "add-hostfile": "pmix.addhostfile",
    "map_by": "pmix.mapby",
    "rank_by": "pmix.rankby",
    "bind_to": "pmix.bindto",
    "ppr": "pmix.ppr",
    "mapper": "pmix.mapper",
    "display_map": "pmix.dispmap",
    "ompi_prefix": "pmix.prefix",
    "ompi_preload_binary": "pmix.preloadbin",
    "ompi_preload_files": "pmix.preloadfiles",
    "ompi_stdin_target": "pmix.stdin",
}
_PMI_ONLY = ("npernode", "pernode", "arch", "soft", "file")
_SYNONYMS = {"hosts": "host", "machinefile": "hostfile"}


def from_pmix(directives: Mapping[str, object]) -> dict[str, str]:
    return {key: str(directives[name]) for key, name in _ATTRIBUTES.items() if name in directives}


def from_pmi(info: Mapping[str, str]) -> dict[str, str]:
    keys = {key: info[other] for other, key in _SYNONYMS.items() if other in info}
    return keys | {key: info[key] for key in (*_ATTRIBUTES, *_PMI_ONLY) if info.get(key)}
