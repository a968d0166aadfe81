"""Barriers of a whole job, which may carry data, as one node's ranks see them.

Each dialect has kinds of its own ("an MPI barrier"), named as a report should call them. A
rank's n-th entry of a kind belongs to round n. Once all ranks here have entered a round, what they
brought goes up the tree as one message, and comes back joined with that of all other nodes, in no
set order: each contribution must tell where it ends.

A rank that exits while others wait for it would hang the job. So a round that stays open for a
moment is made known to all nodes, and the one that has such a rank fails the job.
"""

import asyncio
from collections.abc import Callable, Collection

from pyrun.protocol.record import Record
from pyrun.protocol.tree import Awaited, Contribution, Release, Waiting

_SUSPICION = 0.25  # Seconds. A round that is over sooner costs no message of this sort.

Released = Callable[[bytes], None]


class _Round:
    def __init__(self, timer: asyncio.TimerHandle) -> None:
        self.timer = timer
        self.ranks: list[int] = []
        self.data: list[bytes] = []
        self.waiters: list[Released] = []


class Collectives:
    def __init__(
        self,
        key: tuple[int, int],
        ranks: Collection[int],
        send: Callable[[Record], None],
        on_deserted: Callable[[int, str], None],
    ) -> None:
        self._key = key  # The job and its attempt.
        self._ranks = ranks
        self._send = send
        self._on_deserted = on_deserted
        self._entered: dict[str, dict[int, int]] = {}  # How many rounds, by kind and rank.
        self._open: dict[tuple[str, int], _Round] = {}
        self._awaited: set[tuple[str, int]] = set()
        self._gone: list[int] = []
        self.pooled: set[str] = set()  # Kinds in which we see all ranks here come, or none.

    def enter(self, kind: str, rank: int, data: bytes, released: Released) -> None:
        """One rank enters its next round. `released` gets the whole job's data."""
        self._join(kind, [rank], data, released)

    def enter_all(self, kind: str, data: bytes, released: Released) -> None:
        """All ranks here enter at once, for a dialect that has gathered them itself."""
        self._join(kind, self._ranks, data, released)

    def announce(self, kind: str, rank: int) -> None:
        """A rank has reached a place, such as MPI_Init, that every rank must reach once.

        The waiting is done elsewhere: this only lets us see a rank that will never come.
        """
        if not self._entered.get(kind, {}).get(rank):
            self._count(kind, [rank])

    def absent(self) -> dict[str, list[int]]:
        """For each kind that some rank of the job waits in, the ranks here that have not come."""
        absent: dict[str, list[int]] = {}
        for kind, number in sorted(self._awaited, reverse=True):
            entered = self._entered.get(kind, {})
            if late := [rank for rank in self._ranks if entered.get(rank, 0) <= number]:
                absent[kind] = late
        return absent

    def rank_ended(self, rank: int) -> None:
        self._gone.append(rank)
        for key in self._awaited:
            self._check(*key, [rank])

    def receive(self, message: Release | Awaited) -> None:
        key = message.kind, message.round
        if isinstance(message, Awaited):
            self._awaited.add(key)
            self._check(*key, self._gone)
        elif over := self._open.pop(key, None):
            self._awaited.discard(key)
            over.timer.cancel()
            for released in over.waiters:
                released(message.data)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].timer.cancel()

    def _join(self, kind: str, ranks: Collection[int], data: bytes, released: Released) -> None:
        number, current = self._count(kind, ranks)
        current.data.append(data)
        current.waiters.append(released)
        if len(current.ranks) == len(self._ranks):
            self._send(Contribution(*self._key, kind, number, b"".join(current.data)))
            current.data.clear()

    def _count(self, kind: str, ranks: Collection[int]) -> tuple[int, _Round]:
        entered = self._entered.setdefault(kind, {})
        number = entered.get(next(iter(ranks)), 0)
        entered.update(dict.fromkeys(ranks, number + 1))
        if (kind, number) not in self._open:
            waiting = Waiting(*self._key, kind, number)
            timer = asyncio.get_running_loop().call_later(_SUSPICION, self._send, waiting)
            self._open[kind, number] = _Round(timer)
        current = self._open[kind, number]
        current.ranks += ranks
        return number, current

    def _check(self, kind: str, number: int, gone: list[int]) -> None:
        entered = self._entered.get(kind, {})
        for rank in gone:
            if entered.get(rank, 0) <= number:
                self._on_deserted(rank, kind)
