"""Folding what the gdbs of several ranks have answered."""

import re
from collections.abc import Mapping

from pyrun.protocol.hostlist import fold_numbers

_NOISE = re.compile(
    r"^(?:\[Thread debugging using|Using host libthread_db|\[Switching to Thread|Continuing\.$"
    r"|(?:warning: )?[0-9]+\t(?:in \S+|\S+: No such file or directory\.?)$).*\n?"
    r"|(?<=^#[0-9 ]{3})0x[0-9a-f]+ in ",
    re.MULTILINE,
)
# What differs among processes that are in the same place: addresses, and numbers of processes,
# of frames and in the history of values.
_ACCIDENTAL = re.compile(
    r"(\b0x(?:0000)?(?:7[0-9a-f]|5[5-9a-f]|6[0-5]|aa|ff)[0-9a-f]{10}\b"
    r"|(?:(?<=process )|(?<=LWP ))[0-9]+|^#[0-9]+ +)",
    re.MULTILINE,
)
_VALUE = re.compile(r"\$[0-9]+ = ")
_MPI_FRAME = re.compile(
    r"^#([0-9]+) +(?:0x[0-9a-f]+ in )?p?(mpi_[a-z]\w*) \(", re.MULTILINE | re.IGNORECASE
)


def mpi_call(backtrace: str) -> re.Match[str] | None:
    """The outermost frame of an MPI function. The groups are its number and its name."""
    return [None, *_MPI_FRAME.finditer(backtrace)][-1]


def fold(answers: Mapping[int, str]) -> str:
    """Each different answer once, after its ranks, the most common first."""
    alike: dict[tuple[str, ...], dict[int, list[str]]] = {}
    for rank, answer in sorted(answers.items()):
        # Ranks that wait in one call poll, and are never at one instruction.
        if len(answers) > 1 and answer.startswith("#0 ") and (call := mpi_call(answer)):
            answer = answer[call.start() :]
        if not (answer := _NOISE.sub("", answer).strip("\n")):
            continue
        if value := _VALUE.match(answer):  # A value that was asked for is shown to the last digit.
            pieces = ["", value[0], answer[value.end() :]]
        else:
            pieces = _ACCIDENTAL.split(answer)
        alike.setdefault(tuple(pieces[::2]), {})[rank] = pieces
    lines = []
    for group in sorted(alike.values(), key=lambda group: -len(group)):
        text = "".join(_merged(set(versions)) for versions in zip(*group.values(), strict=True))
        label = f"[{fold_numbers(group)}]"
        if "\n" in text:
            lines += [label, *(f"  {line}" for line in text.split("\n") if line)]
        else:
            lines.append(f"{label} {text}")
    return "".join(f"{line}\n" for line in lines)


def _merged(versions: set[str]) -> str:
    first = min(versions)
    if len(versions) == 1:
        return first
    return "0x..." if first.startswith("0x") else {"$": "$ = ", "#": "#.. "}.get(first[0], "...")
