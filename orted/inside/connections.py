"""Whether a process that uses no CPU waits for the network, as an upload does, or is merely idle.

It waits if it has sent data that its peer has yet to take. It also waits if it is connected to
something outside the job, unless it listens too: a server keeps connections open for ever.
"""

from __future__ import annotations

_TCP_LISTEN = b"0A"
_TCP_AWAITING = b"01", b"02", b"04", b"05"  # ESTABLISHED, SYN_SENT, FIN_WAIT1 and 2.
_UNIX_LISTEN = b"00010000"


def waiting_for_peers(files: dict[int, set[str]]) -> set[int]:
    """`files` has each of the job's processes, with the targets of its links in /proc/PID/fd."""
    sockets = {
        pid: {name[8:-1].encode() for name in names if name.startswith("socket:[")}
        for pid, names in files.items()
    }
    ours = set().union(*sockets.values())
    if not ours:
        return set()
    # The columns: number, local and remote address, state, "unsent:unread", ... and the inode.
    tcp = [row for row in _table("tcp") + _table("tcp6") if row[9] in ours]
    listening = {row[9] for row in tcp if row[3] == _TCP_LISTEN}
    listening |= {row[6] for row in _table("unix") if row[3:4] == [_UNIX_LISTEN]}
    connected = [row for row in tcp if row[3] in _TCP_AWAITING]
    # By ports, since the two ends of one connection may spell an address differently.
    ends = {(row[1][-4:], row[2][-4:]) for row in connected}
    outward = {row[9] for row in connected if (row[2][-4:], row[1][-4:]) not in ends}
    sending = {row[9] for row in connected if int(row[4].partition(b":")[0], 16)}
    return {
        pid
        for pid, own in sockets.items()
        if own & sending or (own & outward and not own & listening)
    }


def _table(name: str) -> list[list[bytes]]:
    try:
        with open(f"/proc/net/{name}", "rb") as file:
            return [line.split() for line in file][1:]
    except OSError:
        return []
