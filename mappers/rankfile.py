"""Rank files: `rank R=HOST slot=CPUS`, a line for each rank, in any order."""

from pyrun.mappers.hostfile import check_host_name
from pyrun.mappers.pinning_words import MAX_LISTED_CPUS
from pyrun.mappers.textfile import at_line, numbered_lines, read_text
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import excerpt, expand_numbers, natural
from pyrun.protocol.placement import RankEntry

_FORM = "Write lines like `rank 0=node1 slot=0-3`, or `slot=1:0-3` for CPUs of package 1."


def read_rankfile(path: str, count: int | None) -> list[RankEntry]:
    return parse_rankfile(read_text(path, "rank file"), path, count)


def parse_rankfile(text: str, name: str, count: int | None = None) -> list[RankEntry]:
    """The entries of the first `count` ranks, or of all."""
    entries: dict[int, RankEntry] = {}
    known_cpus: dict[str, list[tuple[int | None, str]]] = {}
    for number, line in numbered_lines(text):
        try:
            rank, host, slot = _parse_line(line)
            if rank in entries:
                raise UsageError(
                    f"Rank {rank} is already in {entries[rank].where}.", "Keep one of the lines."
                )
            if slot not in known_cpus:
                known_cpus[slot] = _parse_cpus(slot)
        except (UsageError, LimitError) as error:
            raise at_line(error, name, number, line) from None
        entries[rank] = RankEntry(host, known_cpus[slot], f"{name}, line {number}")
    if not entries:
        raise UsageError(f"{name} names no rank.", _FORM)
    size = count or len(entries)
    missing = next((rank for rank in range(size) if rank not in entries), None)
    if missing is not None:
        raise UsageError(
            f"{name} has no line for rank {missing}.",
            f"Give each rank from 0 to {size - 1} a line.",
        )
    return [entries[rank] for rank in range(size)]


def _parse_line(line: str) -> tuple[int, str, str]:
    start, _, rest = line.partition("=")
    middle, _, slot = rest.partition("=")
    words = [*start.split(), *middle.split()]
    if len(words) != 4 or words[0].lower() != "rank" or words[3].lower() not in ("slot", "slots"):
        raise UsageError("This is not a line of a rank file.", _FORM)
    rank, host = natural(words[1]), words[2]
    if rank is None:
        raise UsageError(f"{excerpt(words[1])} is not a rank.", _FORM)
    if host[:2].lower() == "+n" and natural(host[2:]) is not None:
        return rank, host.lower(), slot
    try:
        check_host_name(host)
    except UsageError as error:
        raise UsageError(error.message, _FORM) from None
    return rank, host, slot


def _parse_cpus(text: str) -> list[tuple[int | None, str]]:
    """`1:0,2` is CPUs 0 and 2 of package 1: a package holds until the next one, or a `;`."""
    cpus: list[tuple[int | None, str]] = []
    room = MAX_LISTED_CPUS
    for group in text.split(";"):
        package = None
        for piece in group.split(","):
            before, colon, listed = (part.strip() for part in piece.rpartition(":"))
            if colon:
                package = natural(before)
            if not listed or (colon and package is None):
                raise UsageError(f"{excerpt(text)} is not a list of CPUs.", _FORM)
            room -= 1 if listed == "*" else len(expand_numbers(listed, MAX_LISTED_CPUS))
            if room < 0:
                raise LimitError(f"It lists more than {MAX_LISTED_CPUS:,} CPUs.", _FORM)
            cpus.append((package, listed))
    return cpus
