"""The first record in each direction on every link. Its shape is the same in all versions."""

from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record
from pyrun.protocol.version import PROTOCOL, RELEASE


class Hello(Record):
    protocol: int = PROTOCOL
    release: str = RELEASE


def check_hello(message: Record, peer: str) -> None:
    if not isinstance(message, Hello):
        raise ProtocolError(f"The first message from {peer} was not a hello.")
    if message.protocol != PROTOCOL:
        raise ProtocolError(
            f"This is pyrun {RELEASE} (protocol {PROTOCOL}), but {peer} runs pyrun "
            f"{message.release} (protocol {message.protocol}).",
            "Install the same release on both sides, and restart any resident daemons.",
        )
