"""Finding daemons that stand by for a run, or starting some that will.

Daemons for the same hosts and options stand in numbered places. A run claims the first place that
no other run has, so runs at the same time get daemons of their own, as plain ones do. A claim is
a socket's name: the kernel gives it to one process, and takes it back however that one ends.
"""

import _socket
import os
import sys
from contextlib import suppress
from typing import NamedTuple, NoReturn

from pyrun.client import heads
from pyrun.client.children import cannot_start
from pyrun.launcher.display.messages import say
from pyrun.launcher.invocation import Invocation
from pyrun.launcher.standby.surroundings import digest, fingerprint
from pyrun.protocol import local, secret
from pyrun.protocol.channel import Channel
from pyrun.protocol.client import Create
from pyrun.protocol.errors import AccessError, AlreadyExistsError, PyrunError
from pyrun.protocol.frames import pack
from pyrun.protocol.settings import UniverseSettings
from pyrun.protocol.standby import NAME_PREFIX, Take, Taken

_PLACES = 256
_PATIENCE = 3.0  # Seconds for each answer of a head, which first calls the roll of its nodes.
_OTHER_SCHEDULERS = ("PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "FLUX_JOB_ID")

_claims: list[_socket.socket] = []  # Held until we exit.


class Daemons(NamedTuple):
    channel: Channel
    head: int  # Its pid.


def take(create: Create, invocation: Invocation) -> Daemons | None:
    """Daemons such as `create` describes, or None if this is to be a plain run."""
    if "PYRUN_RANK" in os.environ:  # What a rank leaves running holds up the end of its job.
        return None
    try:
        secret.load()
    except AccessError as error:
        say(f"No daemons will stand by. {error.message}\n{error.remedy}")
        return None
    caller = invocation.caller.pid if invocation.caller else os.getpid()
    directory = os.getcwdb() if _needs_directory(create.settings) else b"/"
    surroundings = invocation.caller.surroundings if invocation.caller else fingerprint()
    kind = digest(surroundings.encode() + pack(create.replace(want_steps=False)) + directory)
    for place in (f"{kind}.{number}" for number in range(_PLACES)):
        try:
            claim = local.listen("claim", place)
        except AlreadyExistsError:
            continue
        try:
            if connection := local.connect("standby", place):
                daemons, name = _take_over(connection, place, invocation)
            else:
                name = NAME_PREFIX + os.urandom(3).hex()
                with local.listen("standby", place) as listener:
                    daemons = _start(create.replace(name=name), place, listener, directory, caller)
                daemons.channel.send(Take(invocation.standby))
        except (AlreadyExistsError, AccessError, _UnfitError):
            claim.close()
            continue
        _claims.append(claim)
        with suppress(AlreadyExistsError):
            _claims.append(local.listen("run", f"{caller}.{name}"))  # For `pyorted ps PID`.
        return daemons
    return None


class _UnfitError(Exception):
    """The daemons in a place are leaving, or still ending the job of a run that was killed."""


def _take_over(
    connection: _socket.socket, place: str, invocation: Invocation
) -> tuple[Daemons, str]:
    channel = Channel(connection, "the head")
    try:
        heads.authenticate(channel, place, _PATIENCE)
        channel.send(Take(invocation.standby))
        answer = channel.receive(_PATIENCE)
    except PyrunError:
        answer = None
    if not isinstance(answer, Taken):
        channel.close()
        raise _UnfitError
    if invocation.display.verbose:
        say(f"Using the daemons that stand by as {answer.universe}.")
    for notice in answer.notices:
        say(notice)
    return Daemons(channel, answer.head), answer.universe


def _needs_directory(settings: UniverseSettings) -> bool:
    """Whether the command that starts a daemon names a file here, as `ssh -i key` does."""
    for word in *settings.ssh_command, *settings.ssh_args, *(settings.remote_python or ()):
        for path in word, word.partition("=")[2], word[2:] * word.startswith("-"):
            if not os.path.isabs(path) and os.path.isfile(path):
                return True
    return False


def _start(
    create: Create, place: str, listener: _socket.socket, directory: bytes, caller: int
) -> Daemons:
    script = os.getsid(caller) if any(map(os.environ.get, _OTHER_SCHEDULERS)) else None
    ours, theirs = _socket.socketpair()
    try:
        pid = os.fork()
    except OSError as error:
        raise cannot_start("the head", error.strerror) from None
    if not pid:
        _become_head(theirs.detach(), create, place, listener.fileno(), directory, script)
    theirs.close()
    return Daemons(Channel(ours, "the head"), pid)


def _become_head(
    descriptor: int, create: Create, place: str, listener: int, directory: bytes, script: int | None
) -> NoReturn:
    """It keeps nothing of its caller's: neither the terminal, nor a file, nor the directory."""
    try:
        from pyrun.launcher.standby import deputies, short_way
        from pyrun.orted import early
        from pyrun.orted.inside.descriptors import close_all_but

        where = short_way.address()
        os.setsid()
        close_all_but(descriptor, listener)
        early.silence(0, 1, 2)
        _open_log()
        os.chdir(directory)
        lifeline, _held_until_we_exit = os.pipe()
        deputies.start(lifeline, where)
        os.close(lifeline)
        shepherd = early.prepare()
        from pyrun.orted.head import standby

        standby.main(descriptor, shepherd, standby.Terms(create, place, listener, script))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _open_log() -> None:
    """It stays empty, but for our bugs and for what ssh or srun say after the start."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    try:
        os.makedirs(f"{state}/pyrun", 0o700, exist_ok=True)
        path = f"{state}/pyrun/standby@{os.uname().nodename}.log"
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        return
    os.dup2(log, 2)
    os.close(log)
