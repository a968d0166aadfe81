"""From what each host has found to the rows of --check: comparing hosts, and folding the rest."""

from collections.abc import Iterator
from typing import get_args

from pyrun.orted.system.python_command import is_python_name
from pyrun.protocol.check import MOST_PEERS, Finding, Findings, Topic, Verdict
from pyrun.protocol.phrases import counted, name_hosts

# If hosts disagree: how bad that is, what to say of the subject, and the remedy.
_DIFFERENCES: dict[Topic, tuple[Verdict, str, str]] = {
    "python": ("warning", "The versions differ", "Install the same ones, or see --remote-python."),
    "directory": (
        "warning",
        "{} holds other files",
        "If it is not shared, copy what the ranks read, or use --ship.",
    ),
    "program": ("failed", "{} differs", "Copy one version to all hosts, or send it with --ship."),
    "libraries": ("warning", "{} differs", "Install the same version on all hosts."),
}


def verdicts(found: Findings) -> list[Finding]:
    """By topic, and within one the worst last."""
    findings = found.findings
    reached = [host for each in findings if each.topic == "python" for host in each.hosts]
    rows = [Finding("hosts", "ok", "reachable", hosts=reached)] if reached else []
    subjects: dict[tuple[Topic, str], list[Finding]] = {}
    for each in findings:
        if each.verdict == "ok" and each.topic in _DIFFERENCES:
            subjects.setdefault((each.topic, each.subject), []).append(each)
        elif each.topic != "network":
            rows.append(each)
    for versions in subjects.values():
        rows += _compare(versions)
    rows = [*_fold_libraries(rows), *_network(findings, list(found.ports))]
    topics, verdicts = get_args(Topic), get_args(Verdict)
    return sorted(rows, key=lambda row: (topics.index(row.topic), verdicts.index(row.verdict)))


def _compare(versions: list[Finding]) -> Iterator[Finding]:
    """One subject, on the hosts that have it."""
    topic, subject = versions[0].topic, versions[0].subject
    by_digest: dict[str, list[str]] = {}
    for each in versions:
        by_digest.setdefault(each.digest, []).extend(each.hosts)
    usual, *others = sorted(by_digest.values(), key=len, reverse=True)
    if topic == "python" or not others:
        same = ", the same on each" if topic in ("directory", "program") and usual[1:] else ""
        yield from (each.replace(text=each.text + same) for each in versions)
    if others:
        verdict, words, remedy = _DIFFERENCES[topic]
        if topic == "program" and is_python_name(subject):  # Hosts are seldom patched at once.
            verdict, words, remedy = _DIFFERENCES["libraries"]
        odd = [host for hosts in others for host in hosts]
        than = "than on" if topic == "directory" else "from that on" if subject else "from those on"
        text = f"{words.format(subject)} {than} {name_hosts(usual)}."
        yield Finding(topic, verdict, text, remedy, subject, hosts=odd)


def _fold_libraries(rows: list[Finding]) -> Iterator[Finding]:
    """Those that are in order are only counted."""
    troubled = {row.subject for row in rows if row.topic == "libraries" and row.verdict != "ok"}
    sound: list[Finding] = []
    for row in rows:
        if row.topic != "libraries" or row.verdict != "ok":
            yield row
        elif row.subject not in troubled:
            sound.append(row)
    if hosts := list(dict.fromkeys(host for row in sound for host in row.hosts)):
        text = f"{len(sound)} found{', the same on each' if hosts[1:] else ''}"
        yield Finding("libraries", "ok", text, hosts=hosts)


def _network(findings: list[Finding], hosts: list[str]) -> Iterator[Finding]:
    """Hosts that are closed to the same others, or to each other, make one row."""
    closed: dict[tuple[str, frozenset[str]], list[Finding]] = {}
    for each in findings:
        if each.topic == "network":
            to_all = len(each.hosts) >= min(len(hosts) - 1, MOST_PEERS)
            closed.setdefault((each.text, frozenset(() if to_all else each.hosts)), []).append(each)
    for (reason, sources), group in closed.items():
        targets = [each.subject for each in group]
        who = f"{name_hosts(sources)} cannot" if sources else "No other host can"
        text = f"{who} connect to {name_hosts(targets)}: {reason}."
        yield Finding("network", "failed", text, group[0].remedy, hosts=targets)
    if hosts[1:] and not closed:
        peers = counted(MOST_PEERS, "other") if len(hosts) > MOST_PEERS + 1 else "every other"
        yield Finding("network", "ok", f"each host reaches {peers}", hosts=hosts)
