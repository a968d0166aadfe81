"""The info keys of MPI_Comm_spawn, as far as both MPI dialects read them alike."""

from pyrun.protocol.hostlist import expand, split_items


def hosts_named(text: str) -> list[str]:
    """The value of `host`: names with commas between them, each perhaps with a count after it."""
    hosts = []
    for item in split_items(text) if text.strip() else ():
        name, _, count = item.strip().rpartition(":")
        hosts += expand(name if name and ":" not in name and count.isdigit() else item.strip())
    return list(dict.fromkeys(hosts))
