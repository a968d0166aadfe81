"""How a run takes daemons that stand by. They are its alone until its link closes."""

from pyrun.protocol.record import Record

NAME_PREFIX = "standby-"  # Of their universe.


class Take(Record):
    """A run's first message. A head that cannot serve it as a new one would, hangs up."""

    seconds: float  # For which the daemons are to stay after this run.


class Taken(Record):
    universe: str
    head: int  # Its pid.
    notices: list[str]  # What the head had to say as it started the daemons.
