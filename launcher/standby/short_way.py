"""The short way: the command hands its run to a deputy, which has pyrun's client loaded already.

Importing that client takes longer than a small job does. So this module imports next to nothing.
It sends the deputy (deputies.py) our command line, variables, directory and open files, passes
signals on to it, and waits for the status:

    command  a nonce
    deputy   a nonce, its proof and its pid
    command  its proof, with the descriptors; then the length of a marshalled request, and that
    deputy   the status, when the run is over
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import marshal
import os
import resource
import sys
import time
from _blake2 import blake2b
from _operator import _compare_digest

from pyrun.launcher.keyboard import Interrupts, suspend
from pyrun.launcher.standby.surroundings import fingerprint
from pyrun.orted.inside.signals import FOR_RANKS

SIZE = 32  # Bytes, of a nonce and of a proof.
MAX_DESCRIPTORS = 253  # Linux refuses a message with more.
PATIENCE = 1.0  # Seconds for a deputy's first answer, after which the long way is quicker.
_TO_STOP = 2.0  # Seconds that it has to pass Ctrl-Z on, or to die of a signal.
_REFUSED = 125


def address() -> str:
    """The abstract socket's name, without its leading NUL."""
    return f"pyrun/{os.geteuid()}/deputy/{fingerprint()}"


def proof(side: bytes, where: str, nonces: bytes) -> bytes:
    """That we know the user's secret (protocol/secret.py), by a MAC that needs no OpenSSL."""
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    folder = folder if os.path.isabs(folder) else os.path.expanduser("~/.config")
    with open(f"{folder}/pyrun/secret", "rb", buffering=0) as file:
        status, text = os.fstat(file.fileno()), file.read(4096)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077 or len(text) < 2 * SIZE:
        raise PermissionError
    return blake2b(side + nonces + where.encode(), key=blake2b(text).digest()).digest()[:SIZE]


def is_ours(connection: _socket.socket) -> bool:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return memoryview(credentials).cast("I")[1] == os.geteuid()


def receive(connection: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionError
        data += piece
    return data


def number(value: int) -> bytes:
    return value.to_bytes(4, signed=True)


def run() -> int | None:
    """Returns the status as `run.main` does; or None, and then nothing has been done."""
    inherited = _inherited()
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        deputy, our_proof = _meet(connection)
        relay = _Relay(deputy)
    except (OSError, ValueError):  # In FIPS mode, Python may refuse BLAKE2 for a proof.
        connection.close()
        return None
    try:
        _hand_over(connection, our_proof, inherited)
    except OSError:  # The deputy does nothing before it has the whole request.
        relay.give_up()
        connection.close()
        return None
    relay.start()
    try:
        status = int.from_bytes(receive(connection, 4), signed=True)
    except OSError:
        passed_on, when = relay.last
        if time.monotonic() < when + _TO_STOP:  # It came before there was a job to give it to.
            return -passed_on
        os.write(2, b"pyrun: The process that ran the job for this command was killed.\n")
        return _REFUSED
    return relay.interrupts.exit_status(status)


def _inherited() -> list[int]:
    """Beside the standard three, a shell may have opened others, as for `--hostfile <(...)`."""
    names = os.listdir("/proc/self/fd")
    return [int(name) for name in names if os.path.lexists(f"/proc/self/fd/{name}")]


def _meet(connection: _socket.socket) -> tuple[int, bytes]:
    """The deputy's pid, and our proof for it. It proves itself first, and so learns nothing."""
    where, ours = address(), os.urandom(SIZE)
    connection.settimeout(PATIENCE)
    connection.connect("\0" + where)
    if not is_ours(connection):
        raise PermissionError
    connection.sendall(ours)
    answer = receive(connection, 2 * SIZE + 4)
    theirs, their_proof, pid = answer[:SIZE], answer[SIZE:-4], answer[-4:]
    if not _compare_digest(their_proof, proof(b"deputy", where, ours + theirs)):
        raise PermissionError
    connection.settimeout(None)
    return int.from_bytes(pid), proof(b"caller", where, ours + theirs)


def _hand_over(connection: _socket.socket, our_proof: bytes, inherited: list[int]) -> None:
    with open("/proc/self/environ", "rb", buffering=0) as file:
        environment = file.read()
    os.umask(umask := os.umask(0))
    kinds = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    limits = {kind: resource.getrlimit(kind) for kind in kinds}
    request = marshal.dumps((os.getpid(), sys.argv, environment, umask, limits, inherited))
    lifeline, _held_until_we_exit = os.pipe()
    descriptors = [lifeline, os.open(".", os.O_PATH), *inherited]
    rights = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
    data = our_proof + number(len(request)) + request
    sent = connection.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    if sent < len(data):
        connection.sendall(data[sent:])


class _Relay:
    """Gives the deputy our signals. What they have to do with our terminal is settled here."""

    def __init__(self, deputy: int) -> None:
        self.interrupts = Interrupts()
        self.last = 0, -_TO_STOP  # The last that could have ended the deputy, and its time.
        self._deputy = deputy
        optional = _signal.SIGHUP, _signal.SIGINT, _signal.SIGQUIT  # As under nohup, or after `&`.
        ignored = {each for each in optional if _signal.getsignal(each) == _signal.SIG_IGN}
        self._signals = FOR_RANKS - ignored | {_signal.SIGTSTP, _signal.SIGCONT}
        self._mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, self._signals)

    def start(self) -> None:
        try:
            _thread.start_new_thread(self._relay, ())
        except RuntimeError:  # A signal will then end us, and that ends the job.
            self.give_up()

    def give_up(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)

    def _relay(self) -> None:
        while True:
            info = _signal.sigwaitinfo(self._signals)
            if not self.interrupts.counts(info):
                continue
            if info.si_signo in FOR_RANKS:
                self.last = info.si_signo, time.monotonic()
            try:
                os.kill(self._deputy, info.si_signo)
                if info.si_signo == _signal.SIGTSTP:
                    self._until_deputy_stops()
                    suspend()
            except OSError:
                return  # It has gone, which the main thread sees too.

    def _until_deputy_stops(self) -> None:
        """If we were continued before that, it would miss its own SIGCONT."""
        deadline = time.monotonic() + _TO_STOP
        while time.monotonic() < deadline:
            with open(f"/proc/{self._deputy}/stat", "rb") as stat:
                if stat.read().rpartition(b") ")[2].startswith(b"T"):
                    return
            time.sleep(0.002)
