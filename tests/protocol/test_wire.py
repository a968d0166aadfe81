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


if __name__ == "__main__":
    PINNED.write_text("\n".join(records()) + "\n")
