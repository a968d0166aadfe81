"""Fails a job whose ranks start MPI and never reach us: each is then a world of one, and exits 0.

It sits among the dialects, which see the ranks start and end. It looks at two unconnected ranks at
a time, ever less often, and stays with those that show signs. docs/mpi.md has the rules.
"""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from pyrun.orted.system.threads import in_thread
from pyrun.orted.wireup.dialects import WireupJob, WireupRank
from pyrun.protocol.errors import REFUSED, LimitError

if TYPE_CHECKING:
    from pyrun.orted.wireup.mpi_signs import Signs

_AT_A_TIME = 2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0  # Seconds, as are the following.
_MOMENT = 1.0
# How long a process that has started MPI may stay unconnected:
_FOR_NEWS = 2.0  # if word of its connection may only be on its way,
_FOR_A_TOOL = 30.0  # if it may be a script's serial step before the real program,
_FOR_INIT = 60.0  # and if MPI_Init may yet look for us.

_HELP = {"-h", "-help", "--help", "help", "-version", "--version"}
_ON_PURPOSE = "To run separate copies on purpose, use --no-env pmi,pmix."
_PASS_THEM_ON = (
    "A wrapper (env -i, sudo, a container) must pass on the PMI_* and PMIX_* variables and the "
    "descriptor that PMI_FD names, and --no-env must not leave them out. With --pmi-port, no "
    f"descriptor is needed. {_ON_PURPOSE}"
)
_OTHER_LIBRARY = (
    "Use an MPI library that speaks PMI-1, PMI-2 or PMIx, not one built only for Cray's PMI, "
    f"and leave it the PMI_* and PMIX_* variables. {_ON_PURPOSE}"
)


class _Suspect:
    def __init__(self, signs: "Signs", now: float) -> None:
        self.signs = signs
        self.since = now  # It has been started, or not started, for this long.
        self.seen = now


class UnconnectedWatch:
    def __init__(self, local_job: WireupJob) -> None:
        self._local_job = local_job
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._turns = deque(local_job.ranks.values())
        self._suspects: dict[int, _Suspect] = {}
        self._does_without = False  # An MPI program was seen to run on without starting MPI.
        self._timer: asyncio.TimerHandle | None = None
        self._looking: asyncio.Task[None] | None = None
        launch = local_job.launch
        on_purpose = "pmi" in launch.spec.no_env and "pmix" in launch.spec.no_env
        if launch.map.size > 1 and not on_purpose:
            self._timer = self._local_job.scope.call_later(_SHORTEST_PAUSE, self._look)

    def attach(self, rank: WireupRank, variables: dict[str, str]) -> None:
        if self._timer and not rank.local_rank:  # After --preload, that may be much later.
            self._began = self._loop.time()
            self.close()
            self._timer = self._local_job.scope.call_later(_SHORTEST_PAUSE, self._look)

    def rank_ended(self, rank: WireupRank) -> None:
        if not self._timer or rank.connected or not rank.exit or rank.exit.returncode < 0:
            return
        suspect = self._suspects.get(rank.rank)
        if suspect and self._is_to_blame(rank, suspect.signs, rank.exit.returncode):
            argv, lacks = suspect.signs.argv, suspect.signs.lacks
        elif self._does_without:
            return
        elif found := self._local_job.programs[rank.seat.app].stripped:
            argv, lacks = found[0], f"the variable {found[1]}"  # It ended before we had a look.
        else:
            return
        self._fail(rank, argv, lacks)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._looking:
            self._looking.cancel()
            self._looking = None

    def _look(self) -> None:
        self._looking = self._local_job.scope.create_task(self._look_at_next())

    async def _look_at_next(self) -> None:
        now, turns = self._loop.time(), self._turns
        for _ in range(min(_AT_A_TIME, len(turns))):
            while turns and (turns[0].exit or turns[0].connected):
                turns.popleft()
            turns.rotate(-1)
        if not turns or self._local_job.stopping:
            return
        chosen = list(islice(reversed(turns), _AT_A_TIME))[::-1]
        for rank in chosen:
            with suppress(LimitError):  # No thread is to be had now.
                self._examine(rank, await self._signs(rank), now)
            if not self._timer:
                return  # That has failed the job.
        age = now - self._began
        pause = age / 3
        if any(rank.rank in self._suspects for rank in chosen):
            turns.rotate(len(chosen))
            pause = age / 100
        pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._timer = self._local_job.scope.call_later(pause, self._look)

    def _examine(self, rank: WireupRank, signs: "Signs | None", now: float) -> None:
        if rank.connected:
            return
        suspect = self._suspects.get(rank.rank)
        if signs is None:
            if suspect and now - suspect.seen > _MOMENT:
                del self._suspects[rank.rank]  # That was only a step, and the rank has gone on.
            return
        if not suspect or (signs.argv, signs.started) != (
            suspect.signs.argv,
            suspect.signs.started,
        ):
            suspect = self._suspects[rank.rank] = _Suspect(signs, now)
        suspect.signs, suspect.seen = signs, now
        if not signs.started:
            self._does_without |= now - suspect.since > _MOMENT
            return
        patience = _FOR_NEWS if signs.own else _FOR_A_TOOL
        if now - suspect.since > (patience if signs.lacks or signs.wired else _FOR_INIT) and (
            signs.own or self._is_a_copy(rank, signs)
        ):
            self._fail(rank, signs.argv, signs.lacks)

    async def _signs(self, rank: WireupRank) -> "Signs | None":
        from pyrun.orted.wireup.mpi_signs import find_signs

        if not rank.pid or rank.exit:
            return None
        local_job = self._local_job
        argv = local_job.command.apps[rank.seat.app].argv
        return await in_thread(find_signs, rank.pid, argv, local_job.forked)

    def _is_to_blame(self, rank: WireupRank, signs: "Signs", status: int) -> bool:
        if not signs.started and (self._does_without or not signs.calls_init):
            return False
        if signs.own:
            return not status or bool(signs.lacks) or signs.wired  # Else MPI_Init itself failed.
        awaited = "MPI_Init" in self._local_job.collectives.absent()
        return not status and (awaited or self._is_a_copy(rank, signs))

    def _is_a_copy(self, rank: WireupRank, signs: "Signs") -> bool:
        """A script that runs a serial tool on purpose does so once, or on each rank's own input."""
        if len(self._local_job.ranks) == 1:
            return rank.rank != 0
        others = (each.signs for number, each in self._suspects.items() if number != rank.rank)
        return any((each.argv, each.cwd) == (signs.argv, signs.cwd) for each in others)

    def _fail(self, rank: WireupRank, argv: list[str], lacks: str) -> None:
        from pyrun.orted.wireup.mpi_signs import find_segments

        if len(argv) > 1 and argv[-1] in _HELP:
            return  # Some programs start MPI even for that. With a value, -h is something else.
        local_job, program = self._local_job, argv[0] if argv else "The program"
        why = f"lacks {lacks}" if lacks else "started MPI without PMI or PMIx"
        detail = f"{program} {why}, so it cannot join the job's {local_job.launch.map.size} ranks."
        # The ranks are about to be stopped, and none of their shared memory is in our folder.
        alive = (each.pid for each in local_job.ranks.values() if each.pid and not each.exit)
        local_job.remove_at_end([path for pid in alive for path in find_segments(pid)])
        local_job.fail(
            "unconnected", REFUSED, rank.rank, detail, _PASS_THEM_ON if lacks else _OTHER_LIBRARY
        )
        self.close()
