"""The names that one head holds, and who waits for which. No I/O: waiters are callbacks."""

from collections.abc import Callable
from typing import NamedTuple

from pyrun.protocol.errors import AccessError, AlreadyExistsError, LimitError, UsageError
from pyrun.protocol.names import (
    GLOBAL,
    LOCAL,
    MAX_NAME_LENGTH,
    MAX_TOTAL_SIZE,
    Publish,
    Published,
    check_size,
)

_OVERHEAD = 512  # What a name counts for besides its text and value.

Waiter = Callable[[Published], None]


class Caller(NamedTuple):
    run: str  # Empty for this head's own ranks and clients.
    job: int | None
    rank: int | None

    def __str__(self) -> str:
        who = "a client" if self.job is None else f"rank {self.rank} of job {self.job}"
        return f"{who} in the run {self.run}" if self.run else who


class Held(NamedTuple):
    request: Publish
    publisher: Caller
    on_gone: Callable[[], None]

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self.request.name) + len(self.request.value)

    def seen_by(self, caller: Caller) -> Published:
        request, (run, job, rank) = self.request, self.publisher
        scope = GLOBAL if run or caller.run else LOCAL
        foreign = "" if run == caller.run else run or "server"
        return Published(request.name, request.value, request.form, scope, job, rank, foreign)

    def belongs_to(self, caller: Caller) -> bool:
        if self.request.lifetime == "universe" or caller == ("", None, None):
            return True  # Nobody's name, or the user who runs this head.
        depth = 3 if self.request.lifetime == "rank" else 2
        return caller[:depth] == self.publisher[:depth]


def check_name(name: str) -> None:
    if not name:
        raise UsageError("A name cannot be empty.")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitError(f"A name has {len(name)} characters, and the limit is {MAX_NAME_LENGTH}.")


class NameTable:
    def __init__(self, max_size: int = MAX_TOTAL_SIZE) -> None:
        self._max_size = max_size
        self._size = 0
        self._held: dict[str, Held] = {}
        self._waiters: dict[str, dict[Waiter, Caller]] = {}

    def publish(
        self, caller: Caller, request: Publish, on_gone: Callable[[], None] = lambda: None
    ) -> None:
        """`on_gone` is called when the name goes, for whatever reason."""
        name, held = request.name, Held(request, caller, on_gone)
        check_name(name)
        check_size(request)
        if name in self._held:
            raise AlreadyExistsError(
                f"The name {name!r} is already published, by {self._held[name].publisher}.",
                "Choose another name, or have its owner unpublish it.",
            )
        if self._size + held.size > self._max_size:
            raise LimitError(
                f"The name server is full: it holds at most {self._max_size:,} bytes.",
                "Unpublish the names that are no longer needed.",
            )
        self._held[name] = held
        self._size += held.size
        for waiter, who in list(self._waiters.get(name, {}).items()):
            if found := self.lookup(who, name):
                self.stop_waiting(name, waiter)
                waiter(found)

    def lookup(self, caller: Caller, name: str) -> Published | None:
        check_name(name)
        held = self._held.get(name)
        if held and held.request.once:
            self.remove(name)
        return held.seen_by(caller) if held else None

    def wait(self, caller: Caller, name: str, waiter: Waiter) -> None:
        """Calls `waiter` when the name is next published. The first to wait is the first served."""
        self._waiters.setdefault(name, {})[waiter] = caller

    def stop_waiting(self, name: str, waiter: Waiter) -> None:
        waiters = self._waiters.get(name, {})
        waiters.pop(waiter, None)
        if not waiters:
            self._waiters.pop(name, None)

    def unpublish(self, caller: Caller, name: str | None) -> bool:
        """Whether there was such a name. None is all that the caller published."""
        if name is None:
            self._remove_where(lambda held: held.publisher == caller)
            return True
        held = self._held.get(name)
        if held and not held.belongs_to(caller):
            raise AccessError(
                f"The name {name!r} belongs to {held.publisher}.",
                "Only its owner can unpublish it.",
            )
        self.remove(name)
        return held is not None

    def remove(self, name: str) -> None:
        if held := self._held.pop(name, None):
            self._size -= held.size
            held.on_gone()

    def rank_ended(self, job: int, rank: int) -> None:
        self._remove_where(
            lambda held: held.publisher == ("", job, rank) and held.request.lifetime == "rank"
        )

    def job_ended(self, job: int) -> None:
        self._remove_where(
            lambda held: held.publisher[:2] == ("", job) and held.request.lifetime != "universe"
        )

    def listing(self, caller: Caller) -> list[Published]:
        return [self._held[name].seen_by(caller) for name in sorted(self._held)]

    def _remove_where(self, chosen: Callable[[Held], bool]) -> None:
        for held in list(filter(chosen, self._held.values())):
            self.remove(held.request.name)
