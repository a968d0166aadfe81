"""`pyorted attach`: this terminal, for one rank's pdb or for a gdb on it."""

import signal
from typing import TYPE_CHECKING

import click

from pyrun.launcher.display.messages import say
from pyrun.launcher.pyorted import universes
from pyrun.launcher.pyorted.jobs import complete_job
from pyrun.protocol.calls import Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import PyrunError, UsageError

if TYPE_CHECKING:
    from pyrun.launcher.debugging.terminal import Terminal

_NUMBER = click.IntRange(0, 1 << 62)


@click.command()
@click.argument("job", type=_NUMBER, shell_complete=complete_job)
@click.argument("rank", type=_NUMBER)
@universes.universe_option
def attach(job: int, rank: int, universe: str | None) -> None:
    """Debug one rank of a running job: in pdb if it waits at a breakpoint, and else in gdb.

    The rank runs on after pdb's `continue` or gdb's `quit`. Ctrl-\\ leaves at any time; a rank
    at a breakpoint then waits for the next terminal.
    """
    from pyrun.launcher.debugging.terminal import Terminal

    terminal = Terminal.find()
    if not terminal or not terminal.available:
        raise UsageError(
            "A debugger needs a terminal, and this command has none, or is in the background.",
            "Through ssh, give -t. `pyorted stack` needs no terminal.",
        )
    for number in signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, _leave)
    with universes.watched(universe) as head:
        try:
            last_words = _converse(head, terminal, job, rank)
        finally:
            terminal.give_back()
    say(last_words, "pyorted")


def _leave(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _converse(head: Channel, terminal: "Terminal", job: int, rank: int) -> str:
    from pyrun.launcher.debugging.attachment import TICK, Attachment, next_message

    attachment = Attachment(head.send, job, rank, terminal.size)
    while not attachment.outcome:
        message = next_message(head, terminal if terminal.taken else None, TICK)
        if isinstance(message, Reply):
            terminal.write(attachment.receive(message))
        if (opened := attachment.opened) and not terminal.taken:
            terminal.take()
            tool = "gdb" if opened.reason in (None, "gdb") else "pdb"
            terminal.say(
                f"Rank {rank} of job {job}, pid {opened.pid} on {opened.host}, in {tool}.",
                "pyorted",
            )
        attachment.serve(terminal)
    if isinstance(attachment.outcome, PyrunError):
        raise attachment.outcome
    ended = attachment.outcome.how == "ended" or (opened and opened.reason == "exception")
    return f"Rank {rank} {'has ended, or is being stopped' if ended else 'runs on'}."
