"""Passes a rank's call on to another daemon, and its replies back."""

from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.record import Record


def relay(exchange: Exchange, target: str, request: Record, call: Incoming) -> None:
    on_reply = call.pass_on if call.id else None
    call.on_cancel = exchange.start(target, request, on_reply, job=call.job, rank=call.rank)
