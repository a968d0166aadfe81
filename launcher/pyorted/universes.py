"""Which universe a tool is meant for, and the connection to its head."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from pyrun.client import heads as client
from pyrun.launcher.display.messages import printable, write_text
from pyrun.launcher.pyorted import slurm_job
from pyrun.protocol import local
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import (
    DisconnectedError,
    NotFoundError,
    PyrunError,
    UsageError,
    WaitTimeoutError,
)
from pyrun.protocol.record import Record
from pyrun.protocol.standby import NAME_PREFIX
from pyrun.protocol.status import GetStatus

T = TypeVar("T")
Command = Callable[..., Any]

ANSWER_TIMEOUT = 15.0
_NONE_RUNNING = "No universe of yours is running on this host."
_ONLY_A_COPY = (
    "A copy of pyrun is running on this host, but only the head of its job takes commands.\n"
    "Run this on the head's host, which --master-addr or --rdzv-endpoint names."
)
IF_IT_HANGS = "If it hangs, kill it with `pyorted stop --force NAME` on its host."
_MOST_LISTED = 8
_COMPLETION_TIMEOUT = 1.0
_PROBE_INTERVAL = 2.0
_OF_SLURM_JOB = "pyrun.universes"  # In click's context: those that --slurm-job has found.


def none_running() -> str:
    fact = _ONLY_A_COPY if local.names("copy") else _NONE_RUNNING
    return f"{fact}\n{slurm_job.hint()}".rstrip()


def _running() -> list[str]:
    """Those on this host; with --slurm-job, only that job's."""
    context = click.get_current_context(silent=True)
    return (context and context.meta.get(_OF_SLURM_JOB)) or local.names("head")


def resolve(universe: str) -> str:
    """A one-shot run listens as PID.xxxx, and its pid is enough."""
    if not universe.isdecimal() or universe in (running := local.names("head")):
        return universe
    matches = [name for name in running if name.startswith(universe + ".")]
    matches += [name for pid, name in _standby_runs() if pid == universe]
    if not matches:
        raise NotFoundError(
            f"No pyrun of yours with pid {universe} has a universe of its own on this host.",
            "`pyorted ps` lists the universes and their jobs.",
        )
    return _only(matches)


def choose(universe: str | None) -> str:
    """The universe that was named, or else the only one, not counting idle ones on standby."""
    if universe:
        return resolve(universe)
    if not (running := _running()):
        remedy = "Start one with `pyorted start NAME`, or give a contact file with --universe."
        raise NotFoundError(none_running(), "" if local.names("copy") else remedy)
    in_use = {name for _, name in _standby_runs()}
    busy = [name for name in running if name in in_use or not name.startswith(NAME_PREFIX)]
    return _only(busy or running)


def _standby_runs() -> list[tuple[str, str]]:
    """The pid of each run that has daemons on standby, and their universe."""
    return [name.partition(".")[::2] for name in local.names("run")]


def _only(names: list[str]) -> str:
    if len(names) > 1:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        raise UsageError(
            f"{len(names)} universes are running on this host: {listed}.",
            "Choose one with --universe NAME, or set PYRUN_UNIVERSE.",
        )
    return names[0]


def connect(universe: str | None, timeout: float = ANSWER_TIMEOUT) -> "closing[Channel]":
    return closing(client.connect(choose(universe), timeout))


def ask(channel: Channel, request: Record, timeout: float | None = ANSWER_TIMEOUT) -> Any:
    try:
        return client.ask(channel, request, timeout)
    except WaitTimeoutError as error:
        raise WaitTimeoutError(error.message, error.remedy or IF_IT_HANGS) from None


@contextmanager
def watched(universe: str | None) -> Iterator[Channel]:
    """A connection for waits of any length. They end in an error if the head stops answering."""
    name, done = choose(universe), threading.Event()
    silence: list[WaitTimeoutError] = []

    def keep_asking() -> None:
        try:
            while not done.wait(_PROBE_INTERVAL):
                ask(probe, GetStatus())
        except WaitTimeoutError as error:
            silence.append(error)
            _wake(channel)
        except PyrunError:
            pass  # The head has gone, which the other connection shows too.

    with connect(name) as channel, connect(name) as probe:
        watcher = threading.Thread(target=keep_asking, daemon=True)
        watcher.start()
        try:
            yield channel
        finally:
            done.set()
            _wake(probe)
            watcher.join()
            if silence:
                raise silence[0]


def _wake(channel: Channel) -> None:
    """End another thread's wait on it."""
    with suppress(OSError):
        channel.connection.shutdown(socket.SHUT_RDWR)


def survey(universe: str | None, look: Callable[[Channel], T]) -> Iterator[T]:
    """What `look` finds in the named universe, or else in each one on this host."""
    for name in [universe] if universe else _running():
        try:
            with connect(name) as channel:
                found = look(channel)
        except PyrunError as error:
            if universe:
                raise
            if not isinstance(error, NotFoundError | DisconnectedError):  # Ended since the listing.
                write_text(f"pyorted: Left out {name}. {printable(str(error))}\n")
        else:
            yield found


def peek(universe: str | None, look: Callable[[Channel], T]) -> T | None:
    """For completion, which must never print an error."""
    try:
        with connect(universe, _COMPLETION_TIMEOUT) as channel:
            return look(channel)
    except PyrunError:
        return None


def complete(_ctx: click.Context, _param: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in local.names("head") if name.startswith(incomplete)]


def _not_empty(ctx: click.Context, _param: click.Parameter, universe: str | None) -> str | None:
    if universe == "" and not ctx.resilient_parsing:  # An unset shell variable must not mean "any".
        raise UsageError("The universe's name is empty.", "Give a name, or leave it out.")
    return universe


def _option(variable: str | None) -> Callable[[Command], Command]:
    return click.option(
        "-u",
        "--universe",
        metavar="UNIVERSE",
        envvar=variable,
        callback=_not_empty,
        shell_complete=complete,
        help="A universe's name, a running pyrun's pid, or a contact file.",
    )


def _slurm_option(function: Command) -> Command:
    """With --slurm-job, the function is called on the host of that job's head, with a terminal
    if we have one."""

    @wraps(function)
    def command(slurm_id: str | None, universe: str | None, **others: Any) -> Any:
        if slurm_id is not None:
            context = click.get_current_context()
            # The variable is about this host, and gives way to what was typed.
            os.environ.pop("PYRUN_UNIVERSE", None)
            if context.get_parameter_source("universe") is ParameterSource.ENVIRONMENT:
                universe = None
            context.meta[_OF_SLURM_JOB] = slurm_job.reach(slurm_id)
        return function(universe=universe, **others)

    return click.option(
        "--slurm-job",
        "slurm_id",
        metavar="ID",
        help="From a login node: look into this Slurm job, such as 1234 or 1234_7.",
    )(command)


def universe_option(function: Command) -> Command:
    return _option("PYRUN_UNIVERSE")(_slurm_option(function))


def universe_argument(function: Command) -> Command:
    """For a command with no other argument: the universe may be given with --universe or bare."""

    @wraps(function)
    def command(bare: str | None, universe: str | None, **others: Any) -> Any:
        if bare and universe and bare != universe:
            raise UsageError(f"Both {bare} and {universe} are named.", "Give one universe.")
        return function(universe=bare or universe or os.environ.get("PYRUN_UNIVERSE"), **others)

    bare = click.argument(
        "bare", metavar="[UNIVERSE]", required=False, callback=_not_empty, shell_complete=complete
    )
    return bare(_option(None)(_slurm_option(command)))
