"""One grammar for the host files of Open MPI, Hydra, PBS and the rest, and for -H.

    [USER@]NAME[:N] [slots=N] [max_slots=M] [user=USER] [port=P] [binding=HOW]

NAME may hold ranges, or be an IPv6 address, which takes brackets if a count follows.
"""

from collections.abc import Sequence

from pyrun.mappers.hosts import merge_hosts
from pyrun.mappers.textfile import at_line, numbered_lines, read_text
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import MAX_HOSTS, MAX_NAME, excerpt, expand, natural, split_items
from pyrun.protocol.placement import MAX_RANKS, Host
from pyrun.protocol.record import Record

_KEYWORDS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "max-slots"), "max_slots"),
    **dict.fromkeys(("user", "username"), "user"),
    "port": "port",
    "binding": "binding",
    "ifhn": "ifhn",  # Old MPICH files have it. Daemons find their interfaces by themselves.
}
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
_FORM = "Write a host on each line, like `node1 slots=4` or `node1:4`."


class Listed(Record):
    """The hosts of a list, and the name and count in each of its entries, repeats included."""

    hosts: list[Host]
    entries: list[str]
    counts: list[int] = []

    @classmethod
    def of(cls, mentions: list[Host]) -> "Listed":
        counts = [1 if host.slots is None else host.slots for host in mentions]
        return cls(merge_hosts(mentions), [host.name for host in mentions], counts)


def read_hostfile(path: str, kind: str = "host file") -> Listed:
    return parse_hostfile(read_text(path, kind), path)


def parse_hostfile(text: str, name: str) -> Listed:
    mentions: list[Host] = []
    first_lines: dict[str, int] = {}
    parsed: dict[str, tuple[list[Host], bool]] = {}  # Schedulers repeat a line for each slot.
    from_ranges = 0
    for number, line in numbered_lines(text):
        try:
            if line not in parsed:
                parsed[line] = _parse_line(line)
            hosts, has_keyword = parsed[line]
            from_ranges += len(hosts) - 1
            _check_size(max(from_ranges, len(first_lines)) + 1)
            for host in hosts:
                if has_keyword and host.name in first_lines:
                    raise UsageError(
                        f"{host.name} is already on line {first_lines[host.name]}, so its slots "
                        "cannot be set here.",
                        "Keep one of the lines.",
                    )
                first_lines.setdefault(host.name, number)
        except (UsageError, LimitError) as error:
            raise at_line(error, name, number, line) from None
        mentions += hosts
    if not mentions:
        raise UsageError(f"{name} names no host.", _FORM)
    listed = Listed.of(mentions)
    for host in listed.hosts:
        if host.max_slots is not None and (host.slots or 0) > host.max_slots:
            raise UsageError(
                f"{name}, line {first_lines[host.name]}: {host.name} has {host.slots} slots, "
                f"which is more than its max_slots={host.max_slots}.",
                "Raise max_slots, or leave it out.",
            )
    return listed


def parse_host_option(given: str | Sequence[str]) -> Listed:
    """The values of -H."""
    mentions: list[Host] = []
    for item in split_items(given if isinstance(given, str) else ",".join(given)):
        try:
            all_cores = item.lower().endswith((":*", ":auto"))
            names, slots, user = _parse_host(item.rpartition(":")[0] if all_cores else item)
            _check_size(len(mentions) + len(names))
            if slots == 0:
                raise UsageError("A host needs at least one slot.", "Leave the host out.")
        except UsageError as error:
            remedy = error.remedy.replace(_FORM, "Write hosts like -H node1,node2:4.")
            raise UsageError(f"-H {excerpt(item)}: {error.message}", remedy) from None
        bare = None if slots or all_cores else 1
        mentions += [Host(name, slots, user, None, None, bare) for name in names]
    if not mentions:
        raise UsageError("-H names no host.", "Write hosts like -H node1,node2:4.")
    return Listed.of(mentions)


def _parse_line(line: str) -> tuple[list[Host], bool]:
    """A line's hosts, and whether it has the keyword `slots`, which may not be repeated."""
    first, *words = line.split()
    if len(split_items(first)) != 1 or first.strip(",") != first:
        raise UsageError("A line names one host, or one range of hosts.", _FORM)
    names, slots, user = _parse_host(first)
    settings = _parse_keywords(words)
    if "slots" in settings:
        if slots is not None:
            raise UsageError("The count of slots is given twice.", "Keep one of them.")
        slots = _slots(settings["slots"])
    if "user" in settings:
        if user not in (None, settings["user"]):
            raise UsageError("Two users are given.", "Keep one of them.")
        user = _user(settings["user"])
    max_slots = _slots(settings["max_slots"]) if "max_slots" in settings else None
    port = _port(settings["port"]) if "port" in settings else None
    slots = max_slots if slots is None else slots
    if binding := settings.get("binding"):
        from pyrun.mappers.pinning_words import hydra_pinning

        hydra_pinning(binding, None, f"binding={excerpt(binding)}")
    hosts = [Host(name, slots, user, port, max_slots, None, binding) for name in names]
    return hosts, "slots" in settings


def _parse_keywords(words: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        typed, equals, value = word.partition("=")
        key = _KEYWORDS.get(typed.lower())
        if not equals:
            raise UsageError(f"{excerpt(word)} is not of the form keyword=value.", _FORM)
        if key is None:
            raise UsageError(
                f"The keyword {excerpt(typed)} is not known.",
                "Use slots, max_slots, user, port or binding.",
            )
        if key in settings:
            raise UsageError(f"{key} is given twice.", "Keep one of them.")
        settings[key] = value
    return settings


def _parse_host(text: str) -> tuple[list[str], int | None, str | None]:
    """The names, count and user in `[USER@]NAME[:N]`."""
    user, at, name = text.rpartition("@")
    count = None
    address, bracket, after = name[1:].partition("]")
    if name.startswith("[") and bracket and address.count(":") > 1 and after[:1] in ("", ":"):
        name, count = address, after[1:] if after else None
    elif name.count(":") == 1 and "]" not in name.partition(":")[2]:
        name, _, count = name.partition(":")
    names = expand(name) if "[" in name else [name]
    check_host_name(names[0])  # The others differ from it only in digits.
    return names, None if count is None else _slots(count), _user(user) if at else None


def check_host_name(name: str) -> None:
    """Names end up in ssh's and srun's arguments, so nothing passes that could be more than one."""
    if name.count(":") > 1:
        from ipaddress import IPv6Address

        try:
            IPv6Address(name)
            plain = not name.strip(_LETTERS + ":%")
        except ValueError:
            plain = False
    else:
        plain = _is_plain(name) and name[0] != "."
    if not plain or len(name) > MAX_NAME:
        raise UsageError(f"{excerpt(name)} is not a host name or an address.", _FORM)


def _user(text: str) -> str:
    if not _is_plain(text.replace("@", "").replace("\\", "")) or len(text) > MAX_NAME:
        raise UsageError(f"{excerpt(text)} is not a user name.", "Write it like kim@node1.")
    return text


def _is_plain(text: str) -> bool:
    return bool(text) and not text.strip(_LETTERS) and text[0] != "-"


def _slots(text: str) -> int:
    slots = natural(text)
    if slots is None or slots > MAX_RANKS:
        raise UsageError(
            f"{excerpt(text)} is not a count of slots.", f"Use a whole number up to {MAX_RANKS:,}."
        )
    return slots


def _port(text: str) -> int:
    port = natural(text)
    if not port or port > 65535:
        raise UsageError(f"{excerpt(text)} is not a port.", "Use a number from 1 to 65535.")
    return port


def _check_size(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise LimitError(f"More than {MAX_HOSTS:,} hosts are named.", "Check the ranges.")
