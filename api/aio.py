"""The asyncio forms of what `pyrun` offers."""

from typing import TYPE_CHECKING

from pyrun.rank.aio_joining import init
from pyrun.rank.me import AsyncRank as Rank
from pyrun.rank.registry import AsyncRegistry as Registry
from pyrun.rank.subscription import AsyncSubscription as Subscription

__all__ = ["Rank", "Registry", "Subscription", "Universe", "call", "connect", "init", "run"]

if TYPE_CHECKING:
    from pyrun.launching.aio import Universe, call, connect, run
else:

    def __getattr__(name: str) -> object:
        """A rank that launches nothing does not pay for these imports."""
        if name not in __all__:
            raise AttributeError(f"module 'pyrun.aio' has no attribute {name!r}")
        from pyrun.launching import aio as aio_launching

        return getattr(aio_launching, name)
