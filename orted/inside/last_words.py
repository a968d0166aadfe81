"""A failing Python rank's notice to its daemon. rank_hook.py loads this once there is a failure.

The notice is one datagram: "PASSWORD JOB RANK KIND STATUS TIME", a newline, and a text for the
report. That of an exception begins with the interpreter's path and a NUL.
orted/wireup/notices.py receives it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

_INSIDE = os.path.dirname(__file__) + "/"
_MAX_TEXT = 1 << 16
_PATIENCE = 2.0  # For a daemon that is too busy to take the notice.


class LastWords:
    def __init__(self, access: str, job: str, rank: str) -> None:
        name, _, password = access.partition(".")[2].partition(".")  # See protocol/local.py.
        self._address = f"\0pyrun/{os.geteuid()}/notices/{name}"
        self._sender = f"{password} {job} {rank}"
        self._time = time.time()

    def uncaught(self) -> None:
        """The interpreter is about to call sys.excepthook. Step in for that one call."""
        if _is_interactive():
            return
        users_hook = sys.excepthook
        _outlast_sigterm()

        def hook(kind: Any, error: BaseException, frames: TracebackType | None) -> None:
            sys.excepthook = users_hook
            sys.last_traceback = error.__traceback__ = frames = _without_ours(frames)
            status = _status_of(error)
            try:
                users_hook(kind, error, frames)
            except SystemExit as request:
                status = _status_of(request)
                raise
            finally:
                self._tell("exception", status, _traceback_of(error))

        sys.excepthook = hook

    def displaced(self) -> None:
        """The tripwire is gone, so an uncaught exception can only be found at the exit."""
        pid = os.getpid()

        def look() -> None:
            error = getattr(sys, "last_value", None)
            frames = getattr(sys, "last_traceback", None)
            if not (error and frames) or os.getpid() != pid or _is_interactive():
                return
            outermost = frames.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
            if outermost and not frames.tb_frame.f_back:
                self._time = time.time()
                error.__traceback__ = _without_ours(frames)
                _outlast_sigterm()
                self._tell("exception", _status_of(error), _traceback_of(error))

        atexit.register(look)

    def exiting(self, request: SystemExit) -> None:
        if _status_of(request) and not _is_interactive():
            _outlast_sigterm()
            text = "" if isinstance(request.code, int) else f"{request.code}\n"
            self._tell("exit", _status_of(request), text)

    def slow_imports(self) -> None:
        """No failure, but news that takes the same way: see import_timer.py."""
        self._send("imports", 0, "")

    def _tell(self, kind: str, status: int, text: str) -> None:
        if not status:
            return
        _skip_mpi_finalize(status)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        self._send(kind, status, text)

    def _send(self, kind: str, status: int, text: str) -> None:
        head = f"{self._sender} {kind} {status} {self._time!r}\n".encode()
        text = f"{sys.executable}\0{text}" if kind == "exception" else text
        body = text.encode("utf-8", "backslashreplace")
        if len(body) > _MAX_TEXT:
            body = body[: _MAX_TEXT // 2] + b"\n[...]\n" + body[-_MAX_TEXT // 2 :]
        try:
            line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
            try:
                line.settimeout(_PATIENCE)
                line.connect(self._address)
                line.send(head + body)
            finally:
                line.close()
        except OSError:
            pass  # Its exit will have to tell.


def _is_interactive() -> bool:
    return bool(sys.flags.inspect or hasattr(sys, "ps1"))


def _status_of(error: BaseException) -> int:
    """What the interpreter would exit with."""
    if isinstance(error, SystemExit):
        return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
    return 128 + int(_signal.SIGINT) if isinstance(error, KeyboardInterrupt) else 1


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename.startswith(_INSIDE):
        frames = frames.tb_next
    return frames


def _traceback_of(error: BaseException) -> str:
    try:
        import traceback

        return "".join(traceback.format_exception(type(error), error, error.__traceback__))
    except Exception:  # A module of the user's shadows one of Python's. Stderr will do.
        return ""


def _outlast_sigterm() -> None:
    """The notice makes pyrun stop the job. This rank's exit handlers get the grace period.

    The program's own handler would end them too, as most call sys.exit.
    """
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)


def _skip_mpi_finalize(status: int) -> None:
    """Have mpi4py leave by MPI_Abort, as `python -m mpi4py` does, and not wait for the peers."""
    set_status = getattr(sys.modules.get("mpi4py.MPI"), "_set_abort_status", None)
    if set_status:
        set_status(status)
        sys._pyrun_hush = _Hush()  # type: ignore[attr-defined]


class _Hush:
    """Dies with `sys`, just before that MPI_Abort, whose banner would blame a call that the user
    never made."""

    def __init__(self) -> None:
        self._open, self._dup2, self._flags = os.open, os.dup2, os.O_WRONLY

    def __del__(self) -> None:
        self._dup2(self._open("/dev/null", self._flags), 2)
