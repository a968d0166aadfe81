"""Hears Python ranks say that they have failed, which may be long before they exit.

It sits among the dialects. The notices are written by inside/last_words.py, which finds our socket
and our password in the rank API's variable. One from inside/prompts.py brings the pty of a pdb.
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
        room = _socket.CMSG_SPACE(_CREDENTIALS_SIZE) + _socket.CMSG_SPACE(8)
        for _ in range(1024):  # Anybody on this host can write here, and must not hold us.
            try:
                notice, attached, _, _ = self._socket.recvmsg(
                    _MAX_NOTICE, room, _socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            pid, uid, _ = memoryview(attached[0][2]).cast("I")
            descriptors = [each for *_, data in attached[1:] for each in memoryview(data).cast("i")]
            password, _, notice = notice.partition(b" ")
            if uid == os.geteuid() and self._access.admits(password):
                self._take(notice, pid, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)

    def _take(self, notice: bytes, pid: int, descriptors: list[int]) -> None:
        head, _, text = notice.partition(b"\n")
        try:
            job, number, kind, code, moment = head.split()
            local_job = self._daemon.local_jobs[int(job)]
            rank, status, when = local_job.ranks[int(number)], int(code), float(moment)
        except (ValueError, KeyError):
            return
        if kind == b"imports":
            local_job.scope.run(local_job.imports_are_slow)
        elif kind == b"console" and len(descriptors) == 2:
            local_job.scope.run(local_job.debug, rank.rank, pid, *map(os.dup, descriptors))
        elif rank.pid in (0, pid) and not local_job.ended:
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
