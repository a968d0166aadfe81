"""What is said on a local socket after the hellos, and before anything else.

To a head, the client sends Challenge, gets Response, and sends Proof: see secret.py. To a node
daemon, a rank sends Password.
"""

from pyrun.protocol.record import Record


class Challenge(Record):
    nonce: bytes


class Response(Record):
    """The proof is empty if the head cannot read the secret."""

    nonce: bytes
    proof: bytes


class Proof(Record):
    proof: bytes


class Password(Record):
    text: str
