"""Finding out where one job's ranks on this node have crashed.

It begins after the head has heard of the failure, and so goes on while the other ranks are stopped.
Only the report waits for it. Ranks with the same addresses share one look-up.
"""

import asyncio
import os
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, NamedTuple

from pyrun.orted.diagnose.crash import cores, symbols
from pyrun.orted.diagnose.crash.printed import Call, read_printed
from pyrun.orted.diagnose.crash.symbols import valid_text
from pyrun.orted.diagnose.crash.traces import Trace
from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.system.programs import find
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.crash import Crash
from pyrun.protocol.errors import LimitError
from pyrun.protocol.stacks import Frame

TIME_LIMIT = 10.0  # Seconds from a crash, however many others are being looked at.
_MOST_CORES = 4  # That are read on one node: each takes gdb a second or more.
_FOR_THE_JOURNAL = 0.5  # systemd-coredump is still at work when the process has gone.
_BACKTRACE = "For the line, run it again with --backtrace."
_NATIVE = "For the native calls below these, add --backtrace."
_UNDER_A_TOOL = "For the line, run it again with --backtrace, and this rank without {}."
_UNWATCHED = "--backtrace was not watching it at that moment, as happens under a debugger."
_NO_SOURCE = "For source lines, compile it with -g."
_NO_ADDR2LINE = "For source lines, install addr2line (of binutils) on its host."
_NO_GDB = "With gdb on its host, pyrun would have read its core."
_RECURSION = "These calls repeat, far deeper than is shown: its stack may have overflowed."
_TOO_SLOW = f"pyrun gave up reading its stack after {TIME_LIMIT:g} s."


class Remains(NamedTuple):
    """What a failed rank has left."""

    pid: int
    signal: int  # That ended it, or the program behind its wrapper script; or 0.
    started: float  # By this host's clock.
    stderr: bytes
    trace: Trace | None
    program: str
    cwd: str
    tool: str = ""  # The flag, --wrap or --gdb, for which --backtrace would leave it out.


class Analysis:
    def __init__(
        self, search_path: str, traced: bool, may_dump: bool, shipped: dict[str, IO[bytes]]
    ) -> None:
        """`shipped` has the files of --ship by their paths here, which may be gone by now."""
        self._search_path, self._traced, self._may_dump = search_path, traced, may_dump
        self._shipped = shipped
        self._symbols = symbols.Symbols(self._find_tool)
        self._turn = asyncio.Lock()
        self._known: dict[object, list[Frame]] = {}
        self._cores_read = 0
        self.found: dict[int, Crash] = {}  # By rank. What is known so far, should time run out.

    async def examine(self, rank: int, remains: Remains) -> None:
        printed, trace = read_printed(remains.stderr), remains.trace
        calls = (trace and trace.calls) or printed.native
        if not (remains.signal or calls or printed.python):
            return
        number = (trace and trace.signal) or remains.signal
        # Until its addresses have names, the rank's own text is the better one.
        words = remains.stderr if printed.native else printed.words
        self.found[rank] = Crash(printed.python, number, "", _TOO_SLOW, words)
        with suppress(TimeoutError, LimitError), ExitStack() as stack:
            async with asyncio.timeout(TIME_LIMIT):
                core = await self._find_core(remains)
                stack.callback(_close, core)
                self.found[rank] = self.found[rank].replace(core=valid_text(core.path))
                async with self._turn:
                    frames = await self._frames(printed.python, calls, remains)
                    self.found[rank] = self.found[rank].replace(frames=frames)
                    unread = ""
                    if not any(each.line for each in frames[len(printed.python) :]):
                        from_core = await self._read_core(core, remains)
                        unread = _NO_GDB if from_core is None else ""
                        if from_core:
                            frames = await self._frames(printed.python, from_core, remains)
                notes = core.note, unread, self._advice(frames, len(printed.python), remains)
                words = printed.words if frames else remains.stderr
                note = valid_text(" ".join(filter(None, notes)))
                self.found[rank] = Crash(frames, number, valid_text(core.path), note, words)

    def _advice(self, frames: list[Frame], pythons: int, remains: Remains) -> str:
        native, trace = frames[pythons:], remains.trace
        if trace and trace.note:
            return trace.note
        if len(native) >= symbols.DEEPEST and len(set(native)) < len(native) // 4:
            return _RECURSION
        if any(frame.line for frame in native):
            return ""
        if native and self._symbols.lacks_addr2line:
            return _NO_ADDR2LINE
        if native:
            return "" if pythons else _NO_SOURCE
        if remains.tool:
            return "" if pythons else _UNDER_A_TOOL.format(remains.tool)
        if self._traced:
            return "" if pythons or trace else _UNWATCHED
        return _NATIVE if pythons else _BACKTRACE

    async def _frames(
        self, python: list[Frame], calls: list[Call], remains: Remains
    ) -> list[Frame]:
        readable = partial(self._readable, cwd=remains.cwd)
        if any(call.address and not call.module and not call.line for call in calls):
            file = await in_thread(readable, remains.program)
            calls = await in_thread(symbols.in_program, calls, remains.program, file)
        calls = [call._replace(address=0) if not call.module else call for call in calls]
        key = (*python, *calls, remains.cwd)
        if key not in self._known:
            calls = await self._symbols.resolve(calls[: symbols.DEEPEST], readable)
            frames = python + symbols.as_frames(calls, bool(python))
            self._known[key] = await in_thread(symbols.with_sources, frames, readable)
        return self._known[key]

    async def _find_core(self, remains: Remains) -> cores.Dumped:
        if not remains.signal:
            return cores.Dumped()
        facts = remains.pid, remains.cwd, remains.started, self._may_dump
        return await in_thread(cores.find_core, cores.core_pattern(), *facts, undo=_close)

    async def _read_core(self, core: cores.Dumped, remains: Remains) -> list[Call] | None:
        """None if that is for lack of gdb."""
        if not (core.file or core.in_journal) or self._cores_read >= _MOST_CORES:
            return []
        self._cores_read += 1
        with ExitStack() as stack:
            program = core.program or remains.program
            program = await in_thread(self._readable, program, remains.cwd)
            file = core.file or await self._from_journal(remains.pid, stack)
            return await self._symbols.read_core(program, _path_of(file)) if file else []

    async def _from_journal(self, pid: int, stack: ExitStack) -> IO[bytes] | None:
        tool = await in_thread(self._find_tool, "coredumpctl")
        if tool and await in_thread(self._find_tool, "gdb"):
            await asyncio.sleep(_FOR_THE_JOURNAL)
            with suppress(OSError):
                file = stack.enter_context(await in_thread(tempfile.TemporaryFile))
                argv = [tool, "--no-pager", f"--output={_path_of(file)}", "dump", str(pid)]
                if (await run_tool(argv, {}))[0] == 0:
                    return file
        return None

    def _find_tool(self, name: str) -> str:
        return find(name, "/", f"{self._search_path}:{os.defpath}")

    def _readable(self, module: str, cwd: str) -> str:
        """The file of a module or a source, as the rank named it. For a thread."""
        name = os.path.normpath(os.path.join(cwd, module.removesuffix(" (deleted)")))
        if file := self._shipped.get(name):
            return _path_of(file)
        path = os.path.join(cwd, module) if "/" in module else find(module, cwd, self._search_path)
        return path if os.path.isfile(path) else ""


def _path_of(file: IO[bytes]) -> str:
    """By which a tool can open it, though it has no name, or has lost it."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _close(core: cores.Dumped) -> None:
    if core.file:
        core.file.close()
