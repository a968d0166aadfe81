"""pdb in a rank: at its prompt, the process's standard streams are a pty that the daemon holds.

rank_hook.py loads this when pdb first stops. The pty goes to the daemon as a notice
(last_words.py), with a socket on which we say when we come to the prompt and when we leave it.
We go on only once the daemon has answered, so that pdb's words and the program's keep their order.
orted/diagnose/consoles/python.py is the other end. Any Python from 3.8 on may run this.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STOPPED, THREAD_STOPPED, FAILED, STEPPING, CONTINUING = b"BTFSC"
_FIONREAD = 0x541B


class Prompts:
    """One for each process, since a forked worker may come to a breakpoint too."""

    def __init__(self, access: str, job: str, rank: str) -> None:
        name, _, password = access.partition(".")[2].partition(".")  # See protocol/local.py.
        self._address = f"\0pyrun/{os.geteuid()}/notices/{name}"
        self._notice = f"{password} {job} {rank} console 0 0\n".encode()
        self._rank = rank
        self._turn = _thread.RLock()  # Threads take turns too.
        self._at_prompt = self._failed = False
        self._scripted = not os.isatty(2) and _has_input()
        self._pty = -1
        self._news: Any = None

    def interact(self, interaction: Callable[..., None], debugger: Any, *args: Any) -> None:
        """In place of Pdb.interaction."""
        with self._turn:
            # A remote pdb has streams of its own, and the `debug` command has ours already.
            elsewhere = not debugger.use_rawinput or self._at_prompt or os.isatty(0)
            if elsewhere or self._scripted or not self._connect():
                interaction(debugger, *args)
                return
            debugger.nosigint = True  # After `continue`, Ctrl-C is for the job again.
            if debugger.prompt == "(Pdb) ":
                debugger.prompt = f"[rank {self._rank}] (Pdb) "
            try:
                self._on_pty(lambda: interaction(debugger, *args), debugger)
            except OSError:
                if not self._is_hung_up():
                    raise
            if self._failed:
                return  # It keeps the terminal until it has told of its failure.
            if self._is_hung_up():
                debugger.set_continue()
                raise SystemExit(1)  # The job is being stopped.
            self._tell(CONTINUING if debugger.stoplineno == -1 or debugger.quitting else STEPPING)

    def post_mortem(self) -> None:
        """The interpreter is about to call sys.excepthook. Follow that call with pdb."""
        users_hook = sys.excepthook

        def hook(kind: Any, error: BaseException, frames: Any) -> None:
            try:
                users_hook(kind, error, frames)
            finally:
                import pdb
                from bdb import BdbQuit

                if frames and not isinstance(error, (KeyboardInterrupt, BdbQuit)):
                    self._failed = True
                    # Given the exception, a newer pdb can go to those that are chained to it.
                    subject: Any = error if hasattr(pdb.Pdb, "do_exceptions") else frames
                    pdb.post_mortem(subject)
                    self._tell(CONTINUING)

        sys.excepthook = hook

    def _connect(self) -> bool:
        if self._pty >= 0:
            return True
        line, theirs = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM), []
        try:
            master, pty = os.openpty()
            news, other = _socket.socketpair()
            news.setblocking(True)
            theirs = [master, other.detach()]
            rights = b"".join(each.to_bytes(4, sys.byteorder) for each in theirs)
            line.setblocking(True)
            line.connect(self._address)
            line.sendmsg([self._notice], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
            self._pty, self._news = pty, news
        except OSError:
            pass  # It is out of the daemon's reach, and pdb does as it would without us.
        line.close()
        for each in theirs:
            os.close(each)
        return self._pty >= 0

    def _on_pty(self, interaction: Callable[[], None], debugger: Any) -> None:
        """readline edits only what is on descriptors 0 and 1."""
        streams = sys.stdin, sys.stdout, sys.stderr, debugger.stdin, debugger.stdout
        _flush(sys.stdout, sys.stderr)
        saved = [os.dup(number) for number in range(3)]
        for number in range(3):
            os.dup2(self._pty, number)
        sys.stdin = debugger.stdin = _text(0, "r")
        sys.stdout = sys.stderr = debugger.stdout = ours = _text(1, "w")
        try:  # A handler of the program's would take Ctrl-C for the end of the job.
            handler = _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            news = FAILED if self._failed else STOPPED
        except ValueError:
            handler, news = None, THREAD_STOPPED
        self._at_prompt = True
        try:
            self._tell(news)
            interaction()
        finally:
            self._at_prompt = False
            if handler is not None:
                _signal.signal(_signal.SIGINT, handler)
            _flush(ours)
            if self._is_hung_up():  # What is left in the buffer is not the rank's output.
                with open(os.devnull, "wb") as null:
                    os.dup2(null.fileno(), 1)
                _flush(ours)
            sys.stdin, sys.stdout, sys.stderr, debugger.stdin, debugger.stdout = streams
            for number, each in enumerate(saved):
                os.dup2(each, number)
                os.close(each)

    def _tell(self, news: int) -> None:
        try:
            if self._news:
                self._news.send(bytes([news]), _socket.MSG_NOSIGNAL)
                self._news.recv(1)
        except ConnectionError:
            pass

    def _is_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._news, 0)
        return bool(poller.poll(0))


def _has_input() -> bool:
    """Whether commands have been piped in, as in `echo continue | pyrun ...`."""
    import fcntl

    try:
        return any(fcntl.ioctl(0, _FIONREAD, bytes(4)))
    except OSError:
        return False


def _text(descriptor: int, mode: str) -> Any:
    return open(descriptor, mode, 1, "utf-8", "backslashreplace", closefd=False)


def _flush(*streams: Any) -> None:
    for stream in streams:
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
