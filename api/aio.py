"""The asyncio forms of what `pyrun` offers."""

from pyrun.aio_joining import init
from pyrun.rank import AsyncRank as Rank
from pyrun.registry import AsyncRegistry as Registry
from pyrun.subscription import AsyncSubscription as Subscription

__all__ = ["Rank", "Registry", "Subscription", "init"]
