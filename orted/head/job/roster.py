"""The nodes of a job that waits for them: one with a range of nodes, or with a copy on each.

The roster says when there are enough for an attempt, and which of them gets which number.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from pyrun.orted.head.job.scope import JobScope
from pyrun.protocol.copies import History
from pyrun.protocol.errors import DisconnectedError, PyrunError
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import counted, name_hosts
from pyrun.protocol.record import Record

_FIRST_NOTICE, _NEXT_NOTICE = 3.0, 60.0  # Seconds until we say who is missing, and to repeat it.
_COMPANY = 1.0  # Seconds that a newcomer waits for others, since each change of size costs work.
_REUNION = 2.0  # Seconds within which all that outlived the last head have found the new one.


class Crew(Protocol):
    """The nodes that a job may have."""

    least: int
    most: int
    patience: float  # Seconds to wait for `least` nodes,
    last_call: float  # and then, before the first attempt, for `most`.

    def present(self) -> list[str]:
        """Those that are ready, in the order in which they are to be numbered."""

    def missing(self) -> str:
        """A sentence on the others."""

    def seats(self) -> Mapping[str, int]:
        """The numbers that nodes had under an earlier head."""

    def history(self) -> History:
        """How far the job had come under earlier heads."""

    def map_on(self, hosts: list[str]) -> JobMap | None:
        """The map, if the nodes have placed their own ranks."""


def seat(present: Sequence[str], before: Mapping[str, int], most: int) -> list[str]:
    """Number the nodes. One keeps its number if it can, since its checkpoints may be local."""
    known = sorted((name for name in present if name in before), key=before.__getitem__)
    chosen = [*known, *(name for name in present if name not in before)][:most]
    kept: dict[int, str] = {}
    for name in chosen:
        if before.get(name, most) < len(chosen):
            kept.setdefault(before[name], name)
    staying = set(kept.values())
    others = (name for name in chosen if name not in staying)
    return [kept.get(number) or next(others) for number in range(len(chosen))]


class Roster:
    def __init__(
        self,
        crew: Crew,
        scope: JobScope,
        tell: Callable[[Record], None],
        refuse: Callable[[PyrunError], None],
        grow: Callable[[str], None],
    ) -> None:
        """`grow` gets the reason to start a running job again, on more nodes."""
        self.crew = crew
        self._scope, self._tell, self._refuse, self._grow = scope, tell, refuse, grow
        self._now = asyncio.get_running_loop().time
        self._seats: dict[str, int] = {}
        self._start: Callable[[list[str]], None] | None = None
        self._last_call: float | None = None  # When it ends.
        self._growing = False

    def gather(self, start: Callable[[list[str]], None]) -> None:
        """Call `start` with the nodes of the next attempt, once there are enough."""
        self._start, self._last_call, self._growing = start, None, False
        self._scope.cancel("growth")
        self._scope.after("patience", self.crew.patience, self._give_up)
        self._scope.after("missing", _FIRST_NOTICE, self._say_missing)
        self.changed()

    def changed(self) -> None:
        """A node has come or gone."""
        crew, present = self.crew, self.crew.present()
        if not self._start:
            if not self._growing and 0 < len(self._seats) < min(len(present), crew.most):
                self._growing = True
                self._scope.after("growth", _COMPANY, self._take_in)
        elif len(present) < crew.least:
            self._last_call = None
            self._scope.cancel("last call")
        elif self._seats or (len(present) >= crew.most and not crew.history().nodes):
            self._go()
        else:
            back = 0 < crew.history().nodes <= len(present)
            end = self._now() + (_REUNION if back else crew.last_call)
            self._last_call = min(end, self._last_call or end)
            self._scope.after("last call", self._last_call - self._now(), self._go)

    def _go(self) -> None:
        start, self._start = self._start, None
        assert start
        self._scope.cancel("patience", "missing", "last call")
        hosts = seat(self.crew.present(), self._seats or self.crew.seats(), self.crew.most)
        self._seats = {name: number for number, name in enumerate(hosts)}
        start(hosts)

    def _take_in(self) -> None:
        self._growing, present = False, self.crew.present()
        size = min(len(present), self.crew.most)
        if size > len(self._seats):
            new = [name for name in present if name not in self._seats]
            verb = "has" if len(new) == 1 else "have"
            self._grow(f"{name_hosts(new)} {verb} joined, so the job starts again on {size} nodes.")

    def _count(self) -> str:
        crew, present = self.crew, self.crew.present()
        wanted = f"{'at least ' * (crew.least < crew.most)}{counted(crew.least, 'node')}"
        has = f"{len(present)} ({name_hosts(present)})" if present else "none"
        return f"The job needs {wanted}, and has {has}. {crew.missing()}".strip()

    def _say_missing(self) -> None:
        if self._last_call is None:
            self._tell(Notice(f"Waiting. {self._count()}"))
        else:
            left, has = max(self._last_call - self._now(), 1), len(self.crew.present())
            wish = f"The job has {has} of up to {self.crew.most} nodes"
            self._tell(Notice(f"{wish}, and waits {left:.0f} s for more."))
        self._scope.after("missing", _NEXT_NOTICE, self._say_missing)

    def _give_up(self) -> None:
        if self._last_call is not None:
            self._go()
            return
        self._start = None
        self._refuse(
            DisconnectedError(
                f"Gave up after {self.crew.patience:g} s. {self._count()}",
                "See why the others did not come, or lower --nnodes.",
            )
        )
