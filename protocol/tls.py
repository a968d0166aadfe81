"""TLS between hosts. A universe has one key, which both ends present and pin.

A head that starts its daemons makes a throwaway key. Copies that meet derive theirs from a secret.
"""

import os
import select
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyrun.protocol.errors import UsageError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPrivateKeyTypes
    from cryptography.hazmat.primitives.hashes import SHA256

_CERTIFICATE = "-----BEGIN CERTIFICATE-----"


def make_key() -> str:
    """A new private key and its self-signed certificate, in PEM."""
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256

    return _with_certificate(ec.generate_private_key(ec.SECP256R1()), SHA256())


def derive_key(secret: bytes, *ids: str) -> str:
    """The same key and certificate for all who have the secret and the ids.

    Anybody who connects sees the certificate, and can test guesses against it: hence scrypt.
    This must never change, or two releases could not even tell each other that they differ.
    """
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    salt = b"\0".join([b"pyrun rendezvous 1", *map(os.fsencode, ids)])
    seed = Scrypt(salt, length=32, n=1 << 14, r=8, p=1).derive(secret)
    return _with_certificate(Ed25519PrivateKey.from_private_bytes(seed), None)


def _with_certificate(key: "CertificateIssuerPrivateKeyTypes", digest: "SHA256 | None") -> str:
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import serialization

    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pyrun")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        # Valid for all time, or a node with a wrong clock would be refused.
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    ).sign(key, digest)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private + certificate.public_bytes(pem)).decode()


def context(key: str, server: bool) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname = False  # The pinned certificate is the identity, on any host.
    tls.verify_mode = ssl.CERT_REQUIRED
    if server:
        tls.num_tickets = 0
    try:
        certificate = key[key.index(_CERTIFICATE) :]
        with _as_path(certificate) as public, _as_path(key) as private:
            tls.load_cert_chain(public, private)
        tls.load_verify_locations(cadata=certificate)
    except (ssl.SSLError, ValueError, TypeError):
        raise UsageError("The universe's key is damaged.", "Copy its contact file again.") from None
    return tls


@contextmanager
def _as_path(text: str) -> Iterator[str]:
    """A path that can be read once. ssl takes only paths, and a key must never touch a disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb", buffering=0) as pipe:
            pipe.write(text.encode()[: select.PIPE_BUF])  # Five times a key, and it cannot block.
        yield f"/proc/self/fd/{reading}"
    finally:
        os.close(reading)
