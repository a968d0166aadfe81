import json
import stat

import pytest

from pyrun.protocol.contact import Contact, read_contact, write_contact
from pyrun.protocol.errors import UsageError

VERSION_1 = {
    "format": "pyrun-contact",
    "version": 1,
    "universe": "lab",
    "addresses": ["127.0.0.1", "::1"],
    "port": 4000,
    "key": "secret",
}
CONTACT = Contact("lab", ["127.0.0.1", "::1"], 4000, "secret")


def test_a_contact_file_is_private_and_of_version_1(tmp_path):
    path = tmp_path / "contact"
    path.write_text("an older file that anybody could read")
    write_contact(CONTACT, str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert json.loads(path.read_text()) == VERSION_1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_version_1_opens_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "contact"
    path.write_text(json.dumps(VERSION_1, indent=2), encoding=encoding, newline="\r\n")
    assert read_contact(str(path)) == CONTACT


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("node01 slots=2", "not a contact file"),
        ("[" * 50000, "not a contact file"),
        (json.dumps(VERSION_1 | {"port": 0}), "not a contact file"),
        (json.dumps(VERSION_1 | {"addresses": [1]}), "not a contact file"),
        (json.dumps(VERSION_1 | {"version": 2}), "format version 2"),
    ],
    ids=["host file", "deep", "port", "address", "newer"],
)
def test_anything_else_is_refused_with_the_reason(tmp_path, text, words):
    path = tmp_path / "contact"
    path.write_text(text)
    with pytest.raises(UsageError, match=words):
        read_contact(str(path))


def test_the_key_is_never_shown():
    assert "secret" not in repr(CONTACT)
