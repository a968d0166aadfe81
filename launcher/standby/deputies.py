"""Keeping a deputy ready: a process that has the client loaded, and becomes the next command.

The other side is short_way.py. One process, which lasts as long as a head, forks the deputies. Each
takes on its caller's files, directory, variables and limits, and then does what the command would.
"""

import _socket
import fcntl
import gc
import marshal
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NoReturn

from pyrun.launcher.invocation import Caller
from pyrun.launcher.standby import short_way
from pyrun.launcher.standby.short_way import SIZE, number, proof, receive
from pyrun.orted import early
from pyrun.orted.inside.descriptors import close_all_but
from pyrun.protocol import local
from pyrun.protocol.errors import REFUSED

Command = Callable[[Caller], int]  # Returns the status. The command's words are in sys.argv.

_BOOT = (
    "import sys; lifeline, where, *sys.path[:] = sys.argv[1:]; "
    "from pyrun.launcher.entry import keep_deputies; keep_deputies(int(lifeline), where)"
)
# The command, and what it loads only for the runs that need it, if many do.
_LOADED_AHEAD = (
    *("launcher.run", "launcher.standby.daemons", "launcher.display.failure_report"),
    *(
        "launcher.session.replay",
        "launcher.session.neighbours",
        "mappers.mapping",
        "mappers.schedulers",
    ),
)
_RETRY = 1.0  # Seconds, while another head's process has the name.
_HEAD_START = 0.5  # Seconds that a run has the CPU before the next deputy is forked unasked.
_STRANGERS_SECONDS = 5.0


def start(lifeline: int, where: str) -> None:
    """Have deputies kept ready until the other end of this pipe or socket is closed."""
    with suppress(OSError):  # Runs will take the long way.
        if pid := os.fork():
            os.waitpid(pid, 0)
            return
        try:
            os.setsid()
            if not os.fork():  # So that it is nobody's child, to be reaped or taken for a stray.
                close_all_but(lifeline)
                early.silence(0, 1, 2)
                os.chdir("/")
                os.set_inheritable(lifeline, True)
                argv = [sys.executable, "-P", "-c", _BOOT, str(lifeline), where, *sys.path]
                os.execv(argv[0], argv)
        finally:
            os._exit(0)


def keep(lifeline: int, where: str, command: Command) -> NoReturn:
    with open("/proc/self/comm", "w") as name:
        name.write("pyrun-deputy")
    for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGXFSZ}:
        signal.signal(each, signal.SIG_IGN if each == signal.SIGPIPE else signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # For a caller's high numbers.
    listener = _socket.socket(_socket.AF_UNIX)
    while not _bind(listener, where):
        _wait(lifeline, seconds=_RETRY)
    for module in _LOADED_AHEAD:
        import_module(f"pyrun.{module}")
    _rehearse()
    gc.freeze()
    while True:
        news, telling = os.pipe()  # The deputy writes when it is taken, and closes when it is done.
        try:
            if not os.fork():
                os.close(news)
                _be_deputy(listener, where, lifeline, telling, command)
        except OSError:
            os._exit(1)  # Runs will take the long way.
        os.close(telling)
        _wait(lifeline, news)
        if os.read(news, 1):
            _wait(lifeline, news, listener.fileno(), seconds=_HEAD_START)
        else:  # It was killed, or cannot run.
            _wait(lifeline, seconds=_HEAD_START)
        os.close(news)


def _bind(listener: _socket.socket, where: str) -> bool:
    try:
        listener.bind("\0" + where)
    except OSError:
        return False
    listener.listen(_socket.SOMAXCONN)
    return True


def _wait(lifeline: int, *readable: int, seconds: float | None = None) -> None:
    """Exits if the head has gone."""
    poller = select.poll()
    poller.register(lifeline, select.POLLRDHUP)
    for descriptor in readable:
        poller.register(descriptor, select.POLLIN)
    if lifeline in dict(poller.poll(seconds and seconds * 1000)):
        os._exit(0)


def _rehearse() -> None:
    """Fills caches; and after a fork it copies, while nobody waits, the pages that a run writes."""
    from pyrun.launcher.options.command_line import parse
    from pyrun.protocol import client
    from pyrun.protocol.frames import pack, unpack
    from pyrun.protocol.report import JobResult

    spec = parse(["-n", "2", "true"], {}).spec
    for message in client.Submit(1, spec), client.Finished(1, JobResult(1, 0, 2, [])):
        unpack(pack(message))


def _be_deputy(
    listener: _socket.socket, where: str, lifeline: int, telling: int, command: Command
) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _rehearse()
        connection = _accept_ours(listener, lifeline)
        listener.close()
        os.write(telling, b".")
        os.close(lifeline)
        _serve(connection, where, telling, command)
    finally:
        os._exit(0)


def _accept_ours(listener: _socket.socket, lifeline: int) -> _socket.socket:
    """Another user's connection must not cost us a fork."""
    while True:
        _wait(lifeline, listener.fileno())
        connection = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        if local.is_ours(connection):
            return connection
        connection.close()


def _serve(connection: _socket.socket, where: str, telling: int, command: Command) -> None:
    descriptors = _admit(connection, where)
    request = receive(connection, int.from_bytes(receive(connection, 4)))
    caller, sys.argv, environment, umask, limits, numbers = marshal.loads(request)
    _, answer, lifeline, directory, *files = _move_above(
        max(numbers), [telling, connection.detach(), *descriptors]
    )
    _die_with(lifeline)
    try:
        for file, its_number in zip(files, numbers, strict=True):
            os.dup2(file, its_number)
            os.close(file)
        os.fchdir(directory)
        os.close(directory)
        os.umask(umask)
        for kind, limit in limits.items():
            resource.setrlimit(kind, limit)
        surroundings = where.rpartition("/")[2]
        status = command(
            Caller(caller, _take_on(environment), surroundings, partial(_exit, answer))
        )
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = REFUSED
    _exit(answer, status)


def _exit(answer: int, status: int) -> NoReturn:
    # The next command may begin at once, and is to find our claim to the daemons given up.
    close_all_but(answer)
    try:
        early.silence(0, 1, 2)
        os.write(answer, number(status))
    finally:
        os._exit(0)


def _admit(connection: _socket.socket, where: str) -> list[int]:
    """The descriptors of a caller that knows the user's secret. Any other gets an exception."""
    connection.settimeout(_STRANGERS_SECONDS)
    nonces = receive(connection, SIZE) + os.urandom(SIZE)
    connection.sendall(nonces[SIZE:] + proof(b"deputy", where, nonces) + number(os.getpid()))
    expected = proof(b"caller", where, nonces)
    room = _socket.CMSG_SPACE(4 * short_way.MAX_DESCRIPTORS)
    connection.settimeout(None)  # It may be suspended just now, and must not find us gone.
    given, [(_, _, rights)], _, _ = connection.recvmsg(SIZE, room)
    if not local.matches(given, expected):
        raise PermissionError
    return memoryview(rights).cast("i").tolist()


def _move_above(highest: int, descriptors: list[int]) -> list[int]:
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, highest + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    return moved


def _die_with(lifeline: int) -> None:
    """The kernel kills us when the caller's end of this pipe closes, even if we are suspended."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    _wait(lifeline, seconds=0)


def _take_on(environment: bytes) -> dict[str, str]:
    entries = [entry.partition("=") for entry in os.fsdecode(environment).split("\0")]
    theirs = {name: value for name, equals, value in entries if name and equals}
    ours = dict(os.environ)
    for name in ours.keys() - theirs.keys():
        del os.environ[name]
    os.environ.update(theirs.items() - ours.items())
    time.tzset()
    return theirs
