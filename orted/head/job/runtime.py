"""What a job uses of its universe."""

from collections.abc import Callable
from typing import NamedTuple

from pyrun.orted.head.events import EventStream
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.scheduler import Scheduler
from pyrun.orted.tree.exchange import Exchange
from pyrun.protocol.record import Record


class Runtime(NamedTuple):
    events: EventStream
    scheduler: Scheduler
    nodes: Nodes
    exchange: Exchange
    send: Callable[[Record], None]  # To the nodes.
    new_launch_name: Callable[[], str]
    for_one_job: bool
