"""The asyncio forms of what `pyrun` offers."""

from typing import TYPE_CHECKING

from pyrun.aio_joining import init
from pyrun.rank import AsyncRank as Rank
from pyrun.registry import AsyncRegistry as Registry
from pyrun.subscription import AsyncSubscription as Subscription

__all__ = ["Rank", "Registry", "Subscription", "Universe", "call", "connect", "init", "run"]

if TYPE_CHECKING:
    from pyrun.aio_launching import Universe, call, connect, run
else:

    def __getattr__(name: str) -> object:
        """A rank that launches nothing does not pay for these imports."""
        if name not in __all__:
            raise AttributeError(f"module 'pyrun.aio' has no attribute {name!r}")
        from pyrun import aio_launching

        return getattr(aio_launching, name)
