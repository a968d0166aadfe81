"""What two processes of one protocol number send each other must be the same.

After a change to a record, raise PROTOCOL if the last release has this number, and write the list
again: `python tests/protocol/test_wire.py`.
"""

import importlib
import pkgutil
from pathlib import Path

from pyrun import protocol
from pyrun.protocol import record
from pyrun.protocol.version import PROTOCOL

PINNED = Path(__file__).with_name("wire.txt")


def records():
    for module in pkgutil.iter_modules(protocol.__path__, "pyrun.protocol."):
        importlib.import_module(module.name)
    lines = (" ".join((tag, *kind._fields)) for tag, kind in sorted(record._by_tag.items()))
    return [f"protocol {PROTOCOL}", *lines]


def test_every_record_keeps_its_tag_and_the_order_of_its_fields():
    assert records() == PINNED.read_text().splitlines()


def test_every_field_that_a_heads_journal_may_hold_still_has_its_name():
    now = {tag: fields for tag, *fields in map(str.split, records())}
    stored = PINNED.parents[1] / "commands/journals/fields-1.txt"
    for tag, *fields in map(str.split, stored.read_text().splitlines()):
        assert set(fields) <= set(now[tag]), f"{tag} needs a migration in protocol/stored.py"


if __name__ == "__main__":
    PINNED.write_text("\n".join(records()) + "\n")
