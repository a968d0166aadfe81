"""Contacts: where a head listens for other hosts, and the key that admits them.

A contact file is this as JSON, readable by its owner alone.
"""

import os

from pyrun.protocol.errors import UsageError
from pyrun.protocol.record import Record

FORMAT = "pyrun-contact"
VERSION = 1
_MAX_SIZE = 1 << 16
_REMEDY = "Give the file that `pyorted serve --contact-file` wrote."


class Contact(Record):
    universe: str
    addresses: list[str]  # Any of them may be dead: the handshake picks.
    port: int
    key: str  # The universe's private key and certificate, in PEM.

    def __repr__(self) -> str:  # Never the key.
        return f"Contact({self.universe!r}, {self.where()})"

    def where(self) -> str:
        outward = [each for each in self.addresses if each not in ("127.0.0.1", "::1")]
        return f"{', '.join(outward or self.addresses)} port {self.port}"

    def to_json(self) -> str:
        import json

        fields = {name: getattr(self, name) for name in self._fields}
        return json.dumps({"format": FORMAT, "version": VERSION, **fields})


def parse_contact(data: bytes, source: str) -> Contact:
    import json

    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"format": "pyrun-contact", "version": int(version)} if version > VERSION:
            raise UsageError(
                f"{source} has format version {version}, and this pyrun reads up to {VERSION}.",
                "Upgrade pyrun on this host.",
            )
        case {
            "format": "pyrun-contact",
            "version": 1,
            "universe": str(universe),
            "addresses": [*addresses],
            "port": int(port),
            "key": str(key),
        } if addresses and all(type(item) is str for item in addresses) and 0 < port < 1 << 16:
            return Contact(universe, addresses, port, key)
    raise UsageError(f"{source} is not a contact file.", _REMEDY)


def read_contact(path: str) -> Contact:
    try:
        with open(path, "rb") as file:
            return parse_contact(file.read(_MAX_SIZE), path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", _REMEDY) from None


def write_contact(contact: Contact, path: str) -> None:
    """Replace the file in one step, so that a node that is rejoining never reads half of it."""
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            try:
                print(contact.to_json(), file=file, flush=True)
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
                raise
    except OSError as error:
        raise UsageError(
            f"Cannot write the contact file {path}: {error.strerror}.",
            "Name a file in a folder that you may write to.",
        ) from None
