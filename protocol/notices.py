"""What pyrun itself has to tell the user of a job, beside the ranks' output and their failures."""

from collections.abc import Iterable

from pyrun.protocol.record import Record


class Notice(Record):
    """Head to client: say this now."""

    text: str


class Note(Record):
    """Something that nodes have to tell when a job has ended."""

    text: str  # In full sentences, and the same on each host where the same has happened.
    hosts: list[str]


def merge_notes(notes: Iterable[Note]) -> list[Note]:
    hosts: dict[str, list[str]] = {}
    for note in notes:
        hosts.setdefault(note.text, []).extend(note.hosts)
    return [Note(*each) for each in hosts.items()]
