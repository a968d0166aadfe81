"""Getting one process's stack, by the best means that this node has and permits."""

import asyncio
import os
import signal
import sys
from typing import NamedTuple

from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.diagnose.observed import (
    JobOutput,
    RankStream,
)
from pyrun.orted.diagnose.stacks import parsing
from pyrun.orted.diagnose.stacks.parsing import GDB_SETTINGS
from pyrun.orted.diagnose.stacks.processes import IN_THE_KERNEL, STOPPED, Process, status_of
from pyrun.orted.inside.descendants import send_signal
from pyrun.orted.inside.rank_hook import STACK_SIGNAL
from pyrun.orted.system.programs import find
from pyrun.orted.system.untraced import untraced
from pyrun.protocol.stacks import Tool

_TOOL_TIME = 5.0  # Seconds, which leaves some for the next tool. The last gets all that is left.
_POLL = 0.05
_LONGEST_DUMP = 1 << 20
_CROWD = 16  # Ranks for each core, from which py-spy would take too long to come first.
# Unpacking the system's separate debug files would make eu-stack ten times slower, and gdb three.
_OPTIONS: dict[Tool, list[str]] = {
    "py-spy": ["dump", "--json"],
    "eu-stack": ["-1", "--module", "--source", "--debuginfo-path=/dev/null"],
    "gdb": [
        "-nx",
        "-batch",
        *(f"-iex=set {each}" for each in GDB_SETTINGS),
        "-ex",
        "backtrace 100",
    ],
}
_PY_SPY = "For Python's frames, install py-spy there: pip install 'pyrun-orte[stacks]'."
_NATIVE = "For a stack, install eu-stack (of elfutils) or gdb there."
_FORBIDDEN = (
    "{} may not attach to it. End any debugger that has, or allow ptrace: "
    "sysctl kernel.yama.ptrace_scope=0, or --cap-add SYS_PTRACE for a container."
)


class Backtrace(NamedTuple):
    tool: Tool | None = None
    threads: parsing.Threads = []
    note: str = ""


class StackTools:
    def __init__(self, search_path: str, output: JobOutput, ranks: int, cores: int) -> None:
        search_path += ":" + os.path.dirname(sys.executable)  # Where our extra puts py-spy.
        self._paths = {tool: find(tool, "/", search_path) for tool in _OPTIONS}
        self._output = output
        self._crowded = ranks > _CROWD * cores
        self._turns = asyncio.Semaphore(min(2 * cores, 32))

    async def look_at(self, process: Process, stderr: RankStream | None) -> Backtrace:
        if process.state == IN_THE_KERNEL:  # It would neither stop for a tool nor take a signal.
            return Backtrace(
                note="It waits for a disk, a file server or a device: see dmesg there."
            )
        tools: list[Tool] = ["eu-stack", "gdb"]
        if process.python:
            for_python: list[Tool] = ["py-spy", "faulthandler"]
            tools[:0] = for_python[::-1] if self._crowded else for_python
        note = _PY_SPY if process.python and not self._paths["py-spy"] else ""
        tools = [tool for tool in tools if tool == "faulthandler" or self._paths[tool]]
        for tool in tools:
            trouble = ""
            if path := self._paths.get(tool):
                limit = None if tool == tools[-1] else _TOOL_TIME
                async with self._turns, untraced(process.pid):
                    threads, trouble = await _attach(tool, path, process, limit)
            else:
                threads = await self._dump(process, stderr) if stderr else []
            if threads:
                second_best = process.python and tool in ("eu-stack", "gdb")
                return Backtrace(tool, threads, note if second_best else "")
            note = note or trouble
        return Backtrace(note=note or _NATIVE)

    async def _dump(self, process: Process, stderr: RankStream) -> parsing.Threads:
        """Have the rank's hook write the stack to stderr, and take it out of the output."""
        pid = process.pid
        hooked = _has_signal(pid, "SigCgt") and not _has_signal(pid, "SigBlk")
        if not hooked or process.state == STOPPED or not _writes_to(pid, stderr):
            return []
        held = stderr.held = bytearray()
        try:
            os.kill(pid, STACK_SIGNAL)
            while stderr.descriptor >= 0 and len(held) < _LONGEST_DUMP:
                await asyncio.sleep(_POLL)
                # A dump has no last line, but the signal is blocked while its handler runs.
                done = not _has_signal(pid, "ShdPnd", "SigBlk")
                self._output.drain(stderr)
                if done:
                    break
        except OSError:
            pass  # It has ended, or belongs to another user.
        finally:
            threads, rest = parsing.from_faulthandler(bytes(held))
            self._output.resume(stderr, rest)
        return threads


async def _attach(
    tool: Tool, path: str, process: Process, limit: float | None
) -> tuple[parsing.Threads, str]:
    """The threads, or else why there are none."""
    finished = False
    argv = [path, *_OPTIONS[tool], "-p", str(process.pid)]
    if tool == "py-spy" and process.state == STOPPED:
        argv.append("--nonblocking")  # It fails to stop what is stopped already.
    try:
        async with asyncio.timeout(limit):
            # With no variables, neither debugger looks for symbols on the network.
            _, out, err = await run_tool(argv, {})
        finished = True
    except TimeoutError:
        return [], f"{tool} took too long."
    except OSError as error:
        return [], f"Cannot run {path}: {error.strerror}."
    finally:
        if not finished and process.state != STOPPED:
            # A tool that is killed as it attaches leaves its SIGSTOP behind.
            send_signal(process.pid, signal.SIGCONT)
    if tool == "py-spy":
        threads = parsing.from_py_spy(out, process.pid)
    else:
        threads = parsing.from_eu_stack(out) if tool == "eu-stack" else parsing.from_gdb(out)
    if "not permitted" in err or "permission denied" in err.lower():
        return threads, _FORBIDDEN.format(tool)
    words = err.strip().partition("\n")[0].replace(str(process.pid), "PID")[:200]
    return threads, f"{tool} found no stack{': ' + words if words else '.'}"


def _has_signal(pid: int, *masks: str) -> bool:
    status = status_of(pid)
    return any(int(status.get(mask, "0"), 16) >> (STACK_SIGNAL - 1) & 1 for mask in masks)


def _writes_to(pid: int, stream: RankStream) -> bool:
    """A rank may have sent its stderr to a file, where a dump does not belong."""
    try:
        ours = stream.terminal or os.readlink(f"/proc/self/fd/{stream.descriptor}")
        return os.readlink(f"/proc/{pid}/fd/2") == ours
    except PermissionError:  # It has made itself undumpable, which also keeps the other tools out.
        return True
    except OSError:
        return False
