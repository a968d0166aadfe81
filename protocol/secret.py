"""The user's secret: a private file, by which a head and a client on its host know each other.

A user id is not enough, for a container may have ours, and share our network and so our abstract
sockets. Each side answers the other's random challenge with an HMAC, and the secret is never sent.
The file is one line: "pyrun-secret", the format's version, and 32 bytes in hexadecimal.
"""

import hmac
import os
from typing import Literal

from pyrun.protocol.errors import AccessError

_FORMAT = b"pyrun-secret"
_VERSION = 1
_SIZE = 32
_ELSEWHERE = "Set XDG_CONFIG_HOME to a folder of your own that you may write to."
_RENEW = "Delete it to have a new one made, and restart your universes."


def path() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    if not os.path.isabs(folder):
        raise AccessError("There is no home folder to keep pyrun's secret in.", _ELSEWHERE)
    return os.path.join(folder, "pyrun", "secret")


def load() -> bytes:
    """The secret, which is made at its first use."""
    where = path()
    try:
        if not os.path.exists(where):
            _create(where)
        with open(where, "rb") as file:
            status, text = os.fstat(file.fileno()), file.read(4096)
    except OSError as error:
        raise AccessError(
            f"Cannot keep pyrun's secret in {where}: {error.strerror}.", _ELSEWHERE
        ) from None
    if status.st_uid != os.geteuid():
        raise AccessError(f"{where} belongs to another user.", _ELSEWHERE)
    if status.st_mode & 0o077:
        raise AccessError(f"Other users have access to {where}.", _RENEW)
    return _parse(text, where)


def as_line(secret: bytes) -> bytes:
    return b"%s %d %s\n" % (_FORMAT, _VERSION, secret.hex().encode())


def _create(where: str) -> None:
    """Of several that do this at once, one wins, and nobody sees half a file: on NFS too."""
    folder = os.path.dirname(where)
    for each in os.path.dirname(folder), folder:  # But never a missing home.
        try:
            os.mkdir(each, 0o700)
        except FileExistsError:
            pass
    draft = f"{where}.{os.urandom(8).hex()}.new"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(as_line(os.urandom(_SIZE)))
            file.flush()
            os.fsync(descriptor)
        os.link(draft, where)
    except FileExistsError:
        pass
    finally:
        os.unlink(draft)


def _parse(text: bytes, where: str) -> bytes:
    try:
        form, version, *rest = text.split()
        if form == _FORMAT and int(version) > _VERSION:
            raise AccessError(
                f"{where} has format version {int(version)}; this pyrun reads up to {_VERSION}.",
                "Upgrade pyrun on this host.",
            )
        [secret] = [bytes.fromhex(word.decode()) for word in rest]
        if form == _FORMAT and len(secret) == _SIZE:
            return secret
    except ValueError:
        pass
    raise AccessError(f"{where} is damaged.", _RENEW)


def new_nonce() -> bytes:
    return os.urandom(_SIZE)


class Prover:
    """Makes the proofs for one universe on this host. It reads all that it needs at once."""

    def __init__(self, universe: str) -> None:
        self._secret = load()
        self._subject = f"pyrun local\n{_network()}\n{universe}"

    def proof(self, side: Literal["head", "client"], nonces: tuple[bytes, bytes]) -> bytes:
        """It holds for one side of one connection, and cannot be relayed to another head."""
        facts = [self._subject, side, *(nonce.hex() for nonce in nonces)]
        return hmac.digest(self._secret, "\n".join(facts).encode(), "sha256")


def _network() -> str:
    """Within which a universe's name is unique. Hosts that share a home share the secret."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/net")
    except OSError:  # A sandbox hides them, from both sides.
        return ""
