"""Hears Python ranks say that they have failed, which may be long before they exit.

It sits among the dialects. The notices are written by inside/last_words.py, which finds our socket
and our password in the rank API's variable.
"""

import _socket
import asyncio
import os

from pyrun.orted.wireup.dialects import WireupJob, WireupNode, WireupRank
from pyrun.protocol.local import RANK_SOCKET_VARIABLE, RankAccess

_MAX_NOTICE = 1 << 17
_CREDENTIALS_SIZE = 12  # The sender's pid, uid and gid.


class _Box:
    """One daemon's socket for the ranks of all its jobs."""

    def __init__(self, daemon: WireupNode, access: RankAccess) -> None:
        self._daemon = daemon
        self._access = access
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0pyrun/{os.geteuid()}/notices/{access.notices}")
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self.read)

    def read(self) -> None:
        room = _socket.CMSG_SPACE(_CREDENTIALS_SIZE)
        for _ in range(1024):  # Anybody on this host can write here, and must not hold us.
            try:
                notice, attached, _, _ = self._socket.recvmsg(_MAX_NOTICE, room)
            except BlockingIOError:
                return
            pid, uid, _ = memoryview(attached[0][2]).cast("I")
            password, _, notice = notice.partition(b" ")
            if uid == os.geteuid() and self._access.admits(password):
                self._take(notice, pid)

    def _take(self, notice: bytes, pid: int) -> None:
        head, _, text = notice.partition(b"\n")
        try:
            job, number, kind, code, moment = head.split()
            local_job = self._daemon.local_jobs[int(job)]
            rank, status, when = local_job.ranks[int(number)], int(code), float(moment)
        except (ValueError, KeyError):
            return
        if rank.pid in (0, pid) and not local_job.ended:
            rank.pid = pid
            local_job.scope.run(
                local_job.foretell, rank.rank, kind == b"exception", status, when, text
            )


_boxes: dict[WireupNode, _Box] = {}


class FailureNotices:
    def __init__(self, local_job: WireupJob) -> None:
        self._daemon = local_job.daemon

    def attach(self, rank: WireupRank, variables: dict[str, str], /) -> None:
        if self._daemon not in _boxes:
            _boxes[self._daemon] = _Box(self._daemon, RankAccess(variables[RANK_SOCKET_VARIABLE]))

    def rank_ended(self, rank: WireupRank, /) -> None:
        _boxes[self._daemon].read()

    def close(self) -> None:
        pass
