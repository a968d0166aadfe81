"""Reaching a head, running or new. The talk that follows is in protocol/client.py."""

import os
import socket
import sys

from pyrun.client.children import cannot_start
from pyrun.protocol import local
from pyrun.protocol.admission import Challenge, Proof, Response
from pyrun.protocol.calls import Call, Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import AccessError, NotFoundError, WaitTimeoutError
from pyrun.protocol.record import Record

_HEAD_FD = 3
PATIENCE = 60.0  # Seconds, for a head that is busy with a large job.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    f"from pyrun.orted.head.boot import become_head; become_head({_HEAD_FD}, %s)"
)


def connect(universe: str, timeout: float = PATIENCE) -> Channel:
    """The head of that name on this host, or the one that a contact file leads to."""
    if "/" not in universe and (connection := local.connect("head", universe)):
        channel = Channel(connection, f"the head of {universe}")
        try:
            authenticate(channel, universe, timeout)
        except BaseException:
            channel.close()
            raise
        return channel
    if "/" in universe or os.path.isfile(universe):
        from pyrun.client.tunnel import open_tunnel

        return open_tunnel(universe)
    running = [name for name in local.names("head") if not name[0].isdecimal()]
    raise NotFoundError(
        f"No universe named {universe} is running on this host.",
        f"Start it with `pyorted start {universe}`"
        + (f", or use one of {', '.join(running)}." if running else "."),
    )


def authenticate(channel: Channel, universe: str, timeout: float) -> None:
    """The head proves itself first: whoever merely holds its name gets only a random number."""
    from pyrun.protocol import secret

    prover, nonce = secret.Prover(universe), secret.new_nonce()
    channel.send(Challenge(nonce))
    match channel.receive(timeout):
        case None:
            raise WaitTimeoutError(
                f"There was no answer from {channel.peer} in {timeout:g} s.",
                "If its log says that it is full, close some of its clients. "
                f"If it hangs, kill it with `pyorted stop --force {universe}`.",
            )
        case Response(theirs, proof) if local.matches(proof, prover.proof("head", (nonce, theirs))):
            channel.send(Proof(prover.proof("client", (nonce, theirs))))
        case _:
            raise AccessError(
                f"The process that holds the name {universe} does not know the secret in "
                f"{secret.path()}.",
                "If it is yours, use the HOME and XDG_CONFIG_HOME that it was started with, or "
                f"end it with `pyorted stop --force {universe}`.",
            )


def start_head(stderr: int = 2, resident: bool = False) -> tuple[Channel, int]:
    """A new head, which waits for Create, and its pid. The caller reaps it, after closing."""
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            return Channel(ours, "the head"), _spawn_head(theirs, stderr, resident)
    except OSError as error:
        ours.close()
        raise cannot_start("the head", error.strerror) from None


def _spawn_head(theirs: socket.socket, stderr: int, resident: bool) -> int:
    with socket.socket(fileno=os.dup(theirs.fileno())) as other:
        # Old C libraries leave a descriptor that is dup2'ed onto itself closed on exec.
        source = other if theirs.fileno() == _HEAD_FD else theirs
        actions = [(os.POSIX_SPAWN_DUP2, stderr, 2)] if stderr != 2 else []
        actions.append((os.POSIX_SPAWN_DUP2, source.fileno(), _HEAD_FD))
        # The head must find pyrun as we did, but none of the user's modules in our directory.
        path = [entry for entry in search_path() if entry != _directory()]
        argv = [sys.executable, "-c", _BOOT % resident, *path]
        return os.posix_spawn(argv[0], argv, os.environ, file_actions=actions)


def search_path() -> list[str]:
    """sys.path in full names. Entries that are relative to a deleted directory are left out."""
    here = _directory()
    return [os.path.abspath(entry) for entry in sys.path if here or os.path.isabs(entry)]


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def ask(channel: Channel, request: Record, timeout: float | None = None) -> Record | None:
    """Make one call on a channel that is used for nothing else."""
    channel.send(Call(1, request))
    while not isinstance(reply := channel.receive(timeout), Reply):
        if reply is None:
            raise WaitTimeoutError(f"There was no answer from {channel.peer} in {timeout:g} s.")
    if reply.refusal:
        raise reply.refusal.error()
    return reply.value
