"""Who is at the other end of a loopback connection.

PMIx and PMI_PORT run over TCP, where a client may claim to be anybody. The kernel knows better. It
tells through sock_diag(7); or, where it lacks that, as gVisor does, in a table of all connections,
which takes far longer to read.
"""

import socket
import struct
import sys
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ESTABLISHED = 1  # A socket that has been closed lingers with uid 0, whoever made it.
_ANY = 0xFFFFFFFF

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ANSWER = struct.Struct("=xB2x48x12xII")  # The state, the uid and the inode in an inet_diag_msg.

_Address = tuple[str, int]


class Peer(NamedTuple):
    uid: int  # As we see it, whatever a container calls it.
    inode: int  # Of its socket, as links in /proc/PID/fd name that.


def peer_of(connection: socket.socket) -> Peer | None:
    """None if that end is gone."""
    try:
        theirs, ours = connection.getpeername(), connection.getsockname()
    except OSError:
        return None
    try:
        return _ask_sock_diag(theirs, ours)
    except OSError:
        return _search_table(theirs, ours)


def _ask_sock_diag(theirs: _Address, ours: _Address) -> Peer | None:
    hosts = socket.inet_aton(theirs[0]), socket.inet_aton(ours[0])
    request = (
        struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, 1 << _ESTABLISHED)
        + struct.pack("!HH16s16s", theirs[1], ours[1], *hosts)
        + struct.pack("=III", 0, _ANY, _ANY)  # Any interface, and no cookie.
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError  # The same answer stands for no such socket, and for no module tcp_diag.
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    return Peer(uid, inode) if state == _ESTABLISHED else None


def _search_table(theirs: _Address, ours: _Address) -> Peer | None:
    wanted = [_as_in_table(theirs), _as_in_table(ours), f"{_ESTABLISHED:02X}"]
    with open("/proc/net/tcp") as table:
        for row in map(str.split, table):
            if row[1:4] == wanted:
                return Peer(int(row[7]), int(row[9]))
    return None


def _as_in_table(address: _Address) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"
