"""Turning addresses into functions and source lines, with addr2line; and cores, with gdb."""

import os
import re
from collections.abc import Callable

from pyrun.orted.diagnose.crash.printed import Call
from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.diagnose.source_lines import source_line
from pyrun.orted.diagnose.stacks.parsing import GDB_FRAME, GDB_SETTINGS
from pyrun.orted.system import elf
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.stacks import Frame

DEEPEST = 100
_LONGEST_NAME = 300
_ADDR2LINE = ("addr2line", "eu-addr2line", "llvm-addr2line")
# Their sources are of no help, and to unpack their debug files takes seconds.
_SYSTEM = re.compile(r"(?:/usr)?/lib(?:64)?/|\[|linux-vdso")
_LIBCS_SOURCE = re.compile(r"\.\./(?:sysdeps|csu)/|\./(?:nptl|signal|stdlib|assert|malloc|misc)/")
_START = re.compile(r"_start$|__libc_start|start_thread$|(?:__)?clone3?$")
_BRACKETS = re.compile(r"(?<!operator)(?<!operator<)(?:<[^<>()]*>|\([^()]*\))")
_ANSWER = re.compile(r"(?P<function>.*)\n(?P<file>.*?):(?P<line>\d+|\?)(?::\d+)?(?: \(.*\))?\n")


class Symbols:
    """The tools of one job on one node. `find` looks up a tool, and is called in a thread."""

    def __init__(self, find: Callable[[str], str]) -> None:
        self._find = find
        self.lacks_addr2line = False

    async def resolve(self, calls: list[Call], readable: Callable[[str], str]) -> list[Call]:
        """Inlined functions become calls of their own. `readable` gives a module's file."""
        unknown = [call for call in calls if not call.line and call.address > 0]
        found: dict[Call, list[Call]] = {}
        for module in dict.fromkeys(call.module for call in unknown):
            if module and not _SYSTEM.match(module):
                own = [call for call in dict.fromkeys(unknown) if call.module == module]
                found |= await self._look_up(await in_thread(readable, module), own)
        return await self._demangled([each for call in calls for each in found.get(call, [call])])

    async def read_core(self, program: str, core: str) -> list[Call] | None:
        """None if there is no gdb."""
        if not (gdb := await in_thread(self._find, "gdb")):
            return None
        settings = (f"-iex=set {each}" for each in (*GDB_SETTINGS, "filename-display absolute"))
        files = [f"--se={program}"] * bool(program) + [f"--core={core}"]
        out = await _output(gdb, "-nx", "-batch", *settings, "-ex", f"bt {DEEPEST}", *files)
        # It shows the innermost frame twice. A handler may have raised the signal again.
        out = out[out.rfind("#0 ") :].rpartition("<signal handler called>")[2]
        return [
            Call(library, function=function.strip("?"), file=file, line=int(line or 0))
            for function, file, line, library in GDB_FRAME.findall(out)
        ]

    async def _look_up(self, path: str, calls: list[Call]) -> dict[Call, list[Call]]:
        tool = await in_thread(next, filter(None, map(self._find, _ADDR2LINE)), "")
        self.lacks_addr2line = not tool
        if not (tool and path):
            return {}
        starts = {"": 0}
        if names := {call.symbol for call in calls} - {""}:
            starts |= await in_thread(elf.symbol_addresses, path, names)
        calls = [call for call in calls if call.symbol in starts]
        addresses = [hex(starts[call.symbol] + call.address) for call in calls]
        out = await _output(tool, "-a", "-f", "-i", "-C", "-e", path, *addresses)
        found = {}
        for call, answer in zip(calls, re.split(r"(?m)^0x[0-9a-f]+\n", out)[1:], strict=False):
            found[call] = [
                call._replace(
                    function=each["function"].partition(" inlined at ")[0].strip("?")
                    or call.function,
                    file=each["file"],
                    line=int(each["line"].replace("?", "0")),
                )
                for each in _ANSWER.finditer(answer)
            ] or [call]
        return found

    async def _demangled(self, calls: list[Call]) -> list[Call]:
        names = list({call.function for call in calls if call.function.startswith("_Z")})
        if not names or not (tool := await in_thread(self._find, "c++filt")):
            return calls
        plain = dict(zip(names, (await _output(tool, *names)).splitlines(), strict=False))
        return [call._replace(function=plain.get(call.function, call.function)) for call in calls]


async def _output(*argv: str) -> str:
    try:
        # With no variables, no tool looks for symbols on the network.
        return (await run_tool(argv, {}))[1]
    except OSError:
        return ""


def in_program(calls: list[Call], program: str, file: str) -> list[Call]:
    """Give their module to the addresses of the program's own, as gfortran prints them bare.

    For a thread.
    """
    shift, span = elf.loaded_at(file, [call.address for call in calls[:-3:-1]])
    return [
        call._replace(module=program, address=call.address - shift)
        if not call.module and call.address in span
        else call
        for call in calls
    ]


def as_frames(calls: list[Call], below_python: bool) -> list[Frame]:
    """The outermost first, without the C library's start, or what Python's own stack tells."""
    frames: list[Frame] = []
    for call in calls[:DEEPEST]:
        if _START.match(call.function) or (below_python and "PyEval_" in call.function):
            break
        function = _bare(call.function.partition("@")[0])[:_LONGEST_NAME] or "??"
        if call.line and not _LIBCS_SOURCE.match(call.file):
            frames.append(Frame(function, valid_text(call.file), call.line))
        elif function != "??" or (
            call.module and frames[-1:] != [Frame("??", valid_text(call.module))]
        ):
            frames.append(Frame(valid_text(function), valid_text(call.module)))
        if function in ("main", "MAIN__"):
            break
    while frames[1:] and frames[-1].function == "??" and "/libc." in frames[-1].file:
        frames.pop()
    return frames[::-1]


def _bare(function: str) -> str:
    """A C++ name without its parameters and template arguments, which can fill a screen."""
    name, count = function.replace("(anonymous namespace)::", ""), 1
    while count:
        name, count = _BRACKETS.subn("", name)
    return name.removesuffix(" const").strip() or function


def valid_text(name: str) -> str:
    """With a ? for each byte of a file's name that is not UTF-8."""
    return name.encode(errors="replace").decode()


def with_sources(frames: list[Frame], readable: Callable[[str], str]) -> list[Frame]:
    """For a thread."""
    sources = {
        frame: source_line(readable(os.path.join(".", frame.file)), frame.line)
        for frame in set(frames)
        if frame.line > 0
    }
    return [each.replace(source=sources.get(each, "")) for each in frames]
