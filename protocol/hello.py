"""The first record in each direction on every link. Its shape is the same in all versions."""

from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record
from pyrun.protocol.version import PROTOCOL, RELEASE

_HEAD_OF = "the head of "


class OtherProtocolError(ProtocolError):
    """The peer runs a release that we cannot talk to."""


class Hello(Record):
    protocol: int = PROTOCOL
    release: str = RELEASE


def check_hello(message: Record, peer: str) -> None:
    if not isinstance(message, Hello):
        raise ProtocolError(f"The first message from {peer} was not a hello.")
    if message.protocol != PROTOCOL:
        name = peer.removeprefix(_HEAD_OF) if peer.startswith(_HEAD_OF) else "NAME"
        raise OtherProtocolError(
            f"This is pyrun {RELEASE} (protocol {PROTOCOL}), but {peer} runs pyrun "
            f"{message.release} (protocol {message.protocol}).",
            "Install the same release on both sides, and restart any resident daemons. "
            f"On the head's host, `pyorted stop {name}` ends a universe of any release after its "
            f"jobs' grace period, and `pyorted stop --force {name}` kills it at once.",
        )
