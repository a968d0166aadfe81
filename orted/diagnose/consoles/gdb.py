"""The console of a gdb that is attached to a rank.

gdb is never the rank's parent, so the rank keeps its streams, its signals and its exit status.
Under --gdb the rank waits in inside/gate.py until gdb has attached, and then becomes its program.
"""

import asyncio
import os
import signal
import tempfile
import termios
from contextlib import suppress
from typing import IO

from pyrun.orted.diagnose.consoles.console import Console, DebuggedJob, DebuggedRank
from pyrun.orted.diagnose.stacks.processes import status_of
from pyrun.orted.inside.descendants import send_signal
from pyrun.orted.inside.rank_hook import STACK_SIGNAL
from pyrun.orted.system.programs import find
from pyrun.orted.system.subreaper import known_children
from pyrun.orted.system.threads import in_thread
from pyrun.orted.system.untraced import is_ours, ptrace_scope, tracer_of, untraced
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import consoles
from pyrun.protocol.errors import AccessError, NotFoundError, PyrunError
from pyrun.protocol.job import raw

_TO_DETACH = 5.0  # Seconds. Killed, gdb leaves its breakpoints in the program.
_DETACHED = 64  # As gdb's exit status.
_READY = "pyrun-gdb-is-ready"
# A session's leader that opens a terminal is controlled by it, and so hears Ctrl-C and a hang-up.
_ON_TERMINAL = ("/bin/sh", "-c", 'cd "$0"; t=$1; shift; exec "$@" 3<&0 <>"$t" >&0 2>&0')
_BEFORE = ["pagination off", "confirm off", "debuginfod enabled off"]
_FOR_PROGRAM = [
    *("editing off", "width 0", "style enabled off", "print thread-events off"),
    "print frame-arguments presence",  # Or no two ranks' frames would be alike.
    f"prompt {consoles.PROMPT.decode()}",
]
# A program that gdb started again would be no rank. After `detach`, gdb has nothing left to do.
_DEFINITIONS = f"""
define run
continue
end
define r
continue
end
define start
tbreak main
continue
end
define pyrun-main-stack
thread 1
backtrace 200
end
define hook-detach
detach
quit {_DETACHED}
end
"""
_FOREIGN = ("PYTHON", "LD_PRELOAD", "LINES", "COLUMNS")  # gdb has a Python of its own.

running: set["asyncio.Task[None]"] = set()  # Each ends when its gdb has.


class GdbConsole(Console):
    def __init__(
        self, job: DebuggedJob, rank: DebuggedRank, exchange: Exchange, pid: int, gated: bool
    ) -> None:
        pty, self._their_end = os.openpty()
        super().__init__(job, rank, exchange, pty, pid)
        self._gated = gated
        self._gdb: asyncio.subprocess.Process | None = None
        self.task: asyncio.Task[None] | None = None
        self._preamble: bytes | None = b""  # What gdb prints until it is ready.

    def attach(self, request: consoles.Attach, call: Incoming) -> None:
        super().attach(request, call)
        if request.for_program:
            modes = termios.tcgetattr(self._pty)
            modes[3] &= ~termios.ECHO
            termios.tcsetattr(self._pty, termios.TCSANOW, modes)
        self.task = self._job.scope.create_task(self._run(request))
        running.add(self.task)
        self.task.add_done_callback(running.discard)

    async def _run(self, request: consoles.Attach) -> None:
        try:
            async with untraced(self.pid):
                self._gdb = gdb = await self._start(request)
                known_children.add(gdb.pid)
                if self.closed:
                    self._dismiss()
                status = await gdb.wait()
            known_children.discard(gdb.pid)
            quit = self._gated and request.in_turn and status != _DETACHED and not self.closed
            if not (quit or self.rank.exit or self._job.stopping):
                send_signal(self.pid, signal.SIGCONT)  # We or gdb may have left it stopped.
            while self._preamble is not None and not self.closed and self._read():
                pass
            if self._preamble is not None:
                raise self._why_not_attached()
            self.close("quit" if quit else "resumed")
        except PyrunError as error:
            self._refuse(error)
        except OSError as error:
            self._refuse(PyrunError(f"Cannot start gdb: {error.strerror}."))
        finally:
            self.close("ended")
            self._close_pty()

    async def _start(self, request: consoles.Attach) -> asyncio.subprocess.Process:
        command = self._job.command
        app = command.apps[self._job.launch.map.app_of(self.rank.rank)]
        given = command.env | app.env
        env = {name: text for name, text in given.items() if not name.startswith(_FOREIGN)}
        env["TERM"] = "dumb" if request.for_program else request.term
        if not (path := await in_thread(find, "gdb", "/", env.get("PATH", os.defpath))):
            raise NotFoundError(
                f"There is no gdb on {self._exchange.address}.",
                "Install it there, or put it on the job's PATH.",
            )
        while self._gated and not self.closed and status_of(self.pid).get("Name") != "pyrun-gate":
            await asyncio.sleep(0.02)  # It has yet to permit us.
        if self.closed:
            raise NotFoundError("The rank has ended.")
        argv = [*_ON_TERMINAL, app.cwd, os.ttyname(self._their_end), path]
        with await in_thread(_definitions) as definitions:
            return await asyncio.create_subprocess_exec(
                *map(raw, [*argv, *self._arguments(request.for_program)]),
                stdin=definitions.fileno(),
                stdout=self._their_end,
                stderr=self._their_end,
                env={raw(name): raw(text) for name, text in env.items()},
                start_new_session=True,
            )

    def _arguments(self, for_program: bool) -> list[str]:
        commands = [
            "set breakpoint pending on",
            f"handle SIGTERM SIGCONT SIGUSR1 SIGUSR2 SIG{STACK_SIGNAL} nostop noprint pass",
            *(f"set {each}" for each in (_FOR_PROGRAM if for_program else ())),
        ]
        if self._gated:
            # The gate's own symbols are of no interest, and would make the start 20 times slower.
            commands += ["file /bin/true", "set exec-file-mismatch off", "set auto-solib-add off"]
            commands += [f"attach {self.pid}", "tcatch exec", "continue"]
            commands += ["handle SIGSTOP nostop noprint nopass"]
            commands += ["set auto-solib-add on", "sharedlibrary", f"echo {_READY}"]
        else:
            commands += [f"attach {self.pid}", f"echo {_READY}", "frame", "set confirm on"]
        commands += [] if for_program else ["set pagination on"]
        return [
            *("-q", *(f"-iex=set {each}" for each in _BEFORE), "-x", "/dev/fd/3"),
            *(f"-ex={each}" for each in commands),
        ]

    def _show(self, data: bytes) -> None:
        if self._preamble is None:
            if data.endswith((b"(gdb) ", consoles.PROMPT)):
                self._send_ranks_output()
            super()._show(data)
            return
        before, ready, rest = (self._preamble + data).partition(_READY.encode())
        self._preamble = before[-4096:]
        if ready and self._gdb and tracer_of(self.pid) != self._tracer():
            self._refuse(self._why_not_attached())
        elif ready:
            if self._gated:  # `run` discards it. If gdb is quit first, the program never begins.
                send_signal(self.pid, signal.SIGSTOP)
            self._preamble = None
            super()._show(rest)

    def _tracer(self) -> int:
        """Our gdb's pid, or that of the real one behind a site's wrapper script."""
        assert self._gdb
        tracer = tracer_of(self.pid)
        with suppress(ProcessLookupError):
            if tracer and os.getsid(tracer) == self._gdb.pid:
                return tracer
        return self._gdb.pid

    def _why_not_attached(self) -> PyrunError:
        cause = f"gdb cannot attach to rank {self.rank.rank} on {self._exchange.address}"
        said = (self._preamble or b"").decode(errors="replace").strip()
        if (tracer := tracer_of(self.pid)) and not is_ours(tracer):
            return AccessError(f"{cause}: process {tracer} traces it.", "End that debugger first.")
        if ptrace_scope() == "1" and not self._gated:
            return AccessError(
                f"{cause}: kernel.yama.ptrace_scope is 1 there.",
                "Start the job with --gdb, which works even so. Or have root set it to 0.",
            )
        if "ptrace" in said:
            return AccessError(
                f"{cause}: ptrace is not permitted there.",
                "It needs kernel.yama.ptrace_scope below 2, and in a container SYS_PTRACE.",
            )
        return PyrunError(f"{cause}. It said:\n{said[-500:]}")

    def _refuse(self, error: PyrunError) -> None:
        terminal, self.terminal = self.terminal, None
        if terminal:
            terminal.refuse(error)
        self.close("ended")

    def _left(self) -> None:
        super()._left()
        self.close("resumed")

    def _hang_up(self) -> None:
        if not self.task:
            self._close_pty()
        elif self._gdb:
            self._dismiss()

    def _dismiss(self) -> None:
        """gdb takes out its breakpoints and detaches. The pty is kept for what it then prints."""
        assert self._gdb and self.task
        if self._gdb.returncode is None:
            send_signal(-self._gdb.pid, signal.SIGTERM)
            self._loop.add_reader(self._pty, self._discard)
            last = self._loop.call_later(_TO_DETACH, send_signal, -self._gdb.pid, signal.SIGKILL)
            self.task.add_done_callback(lambda _: last.cancel())

    def _discard(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._pty, consoles.WINDOW)

    def _close_pty(self) -> None:
        self._loop.remove_reader(self._pty)
        os.close(self._pty)
        os.close(self._their_end)


def _definitions() -> IO[bytes]:
    """`define` works only in a file, and gdb reads none that it cannot seek in."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (the caller closes it)
    file.write(_DEFINITIONS.encode())
    return file
