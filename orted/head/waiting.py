"""Telling the user, while a job is ending, why it ends and whom pyrun is waiting for."""

from pyrun.protocol.phrases import headline, name_commands, name_hosts, ranks_on
from pyrun.protocol.report import Failure
from pyrun.protocol.tree import SlowToEnd


def first_news(cause: Failure, job: int, stopping: bool) -> str:
    """The report has to wait for the last rank. This does not."""
    title = headline(cause, job)
    sentences = [f"{title}." * bool(title), cause.detail]
    sentences.append("Stopping the job." if stopping else "The other ranks go on.")
    return " ".join(filter(None, sentences))


def waiting_for(reports: list[SlowToEnd], job: int, seconds: float) -> str:
    whom = []
    for number in sorted({each.job for each in reports if each.ranks}):
        own = [each for each in reports if each.job == number and each.ranks]
        ranks = [rank for each in own for rank in each.ranks]
        whom.append(ranks_on(ranks, [each.host for each in own], number, job))
    if helping := [each for each in reports if each.helpers]:
        commands = name_commands([command for each in helping for command in each.helpers])
        hosts = name_hosts([each.host for each in helping])
        whom.append(f"{commands}, which ranks on {hosts} left running")
    return (
        f"Waiting up to {max(seconds, 1):.0f} s more (--grace) for {', and for '.join(whom)}. "
        "A second Ctrl-C kills at once."
    )
