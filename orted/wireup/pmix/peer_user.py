"""Who is at the other end of a loopback connection.

PMIx runs over TCP, where libpmix believes whatever user a client claims to be. The kernel knows
better, and tells through sock_diag(7).
"""

import socket
import struct

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ESTABLISHED = 1
_ANY = 0xFFFFFFFF

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ANSWER = struct.Struct("=xB2x48x12xI")  # The state and the uid in an inet_diag_msg.


def peer_user(connection: socket.socket) -> int | None:
    """The uid that owns the other end, or None if that end is gone."""
    try:
        (their_host, their_port), (host, port) = connection.getpeername(), connection.getsockname()
    except OSError:
        return None
    request = (
        struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, 1 << _ESTABLISHED)
        + struct.pack("!HH16s16s", their_port, port, *map(socket.inet_aton, (their_host, host)))
        + struct.pack("=III", 0, _ANY, _ANY)  # Any interface, and no cookie.
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that has been closed lingers with uid 0, whoever made it.
    return int(uid) if state == _ESTABLISHED else None
