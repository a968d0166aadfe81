"""A daemon's own children, and the orphans that it inherits when a shepherd is killed."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from pyrun.orted.inside.descendants import PATIENCE, is_gone, kill_once

# The children that are no orphans: shepherds, ssh, a PMIx host, a debugger.
known_children: set[int] = set()


async def kill_orphans(shepherd: int) -> None:
    """Kill and reap a shepherd, and all that was below it."""
    known_children.discard(shepherd)
    killed = {shepherd}
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            while more := set(kill_once(known_children)) - killed:  # They may have forked.
                killed |= more
                await asyncio.sleep(0.002)
            await _reap(killed)


async def _reap(pids: Collection[int]) -> None:
    pause = 0.001
    while pids := [pid for pid in pids if not is_gone(pid)]:
        await asyncio.sleep(pause := min(2 * pause, 0.1))
