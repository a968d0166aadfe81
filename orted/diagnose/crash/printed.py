"""The backtraces that ranks print as they die: Open MPI's, UCX's, gfortran's, and the like.

A rank's stderr may hold several, as when UCX's handler passes the signal on to Python's.
"""

import os
import re
from typing import NamedTuple

from pyrun.orted.diagnose.stacks.parsing import from_faulthandler
from pyrun.protocol.stacks import Frame


class Call(NamedTuple):
    """A native frame, as far as it is known."""

    module: str = ""  # The program or library; nothing if the address is one in memory.
    address: int = 0  # In the module's file, or from `symbol` if there is one.
    symbol: str = ""
    function: str = ""
    file: str = ""
    line: int = 0


class Printed(NamedTuple):
    native: list[Call]  # The innermost first. Each address is inside its instruction.
    python: list[Frame]  # The outermost first.
    words: bytes  # All the rest.


_HEX = "0x[0-9a-f]+"
_OFFSET = rf"(?P<symbol>[^()+\s]*)\+(?P<offset>{_HEX})"
# As backtrace_symbols(3) has it.
_GLIBC = rf"(?P<module>[^()\[\n]*?) ?(?:\((?:{_OFFSET})?\))? ?\[(?P<address>{_HEX}|\(nil\))\]"
_SOURCE = r"(?P<file>.+?):(?P<line>\d+)"
_OPEN_MPI = r"\[\S+:\d+\] "


class _Format(NamedTuple):
    start: str
    frames: list[str]
    end: str = ""
    in_handler: bool = True  # It begins with the frames of the handler that prints it.


_FORMATS = [
    _Format(
        rf"{_OPEN_MPI}\*\*\* Process received signal \*\*\*\n(?P<keep>(?:{_OPEN_MPI}[A-Z].*\n)*)",
        [rf"{_OPEN_MPI}\[ *\d+\] {_GLIBC}\n"],
        rf"{_OPEN_MPI}\*\*\* End of error message \*\*\*\n",
    ),
    _Format(
        r"==== backtrace(?: \(tid: *\d+\))? ====\n",
        [rf" *\d+ {_HEX} (?P<function>.*?)\(\)  {_SOURCE}\n", rf" *\d+ +{_GLIBC}\n"],
        r"=+\n",
    ),
    _Format(
        r"(?:Backtrace for this error|Error termination. Backtrace):\n",
        [rf"#\d+ +(?P<inside>{_HEX}) in (?P<function>.*)\n(?:\tat {_SOURCE}\n)?"],
        in_handler=False,
    ),
    _Format(
        r"(?P<keep>==\d+== Process terminating with default action of signal (?:[4678]|11) .*\n"
        r"(?:==\d+==  \w.*\n)*)",
        [
            rf"==\d+== +(?:at|by) 0x\w+: (?P<function>.*?)"
            rf"(?: \((?:in (?P<library>.*)|{_SOURCE})\))?\n"
        ],
        r"(?:==\d+== .*\n)*",
        in_handler=False,
    ),
    _Format(
        r"(?:=+\n)?(?P<keep>==\d+==ERROR: AddressSanitizer.*\n(?:\S.*\n)*)",
        [
            rf" +#\d+ {_HEX} in (?P<function>.*) {_SOURCE}(?::\d+)?\n",
            rf" +#\d+ {_HEX} (?:in (?P<function>.*))? \((?P<library>.*)\+{_HEX}\).*\n",
        ],
        r"(?:.*\n)*?==\d+==ABORTING\n",
        in_handler=False,
    ),
    _Format(
        r"Current thread's C stack trace \(most recent call first\):\n",
        [rf'  Binary file "(?P<module>.*)"(?:, at {_OFFSET})? \[(?P<address>{_HEX})\]\n'],
        r"  <.*>\n",
    ),
]
_PYTHON = re.compile(
    rb"^Fatal Python error: (?:Segmentation fault|Aborted|Bus error|Illegal instruction"
    rb"|Floating.point exception)\n",
    re.MULTILINE,
)
_PYTHONS_MODULES = re.compile(rb"^Extension modules: .*\n?", re.MULTILINE)
_TRAMPOLINE = re.compile(r"libc[.-]|libpthread|linux-vdso|.*sigaction\.c|__restore_rt|killpg")
_HANDLERS_DEPTH = 6


def read_printed(stderr: bytes) -> Printed:
    python, stderr = _python(stderr)
    text, native = os.fsdecode(stderr), list[Call]()
    for each in _FORMATS:
        calls, text = _take(each, text)
        native = native or calls
    return Printed(native, python, os.fsencode(re.sub(r"\n\n+", "\n", text).lstrip("\n")))


def _python(stderr: bytes) -> tuple[list[Frame], bytes]:
    """The thread that crashed; or the main one, if that was a library's own thread."""
    *earlier, dump = _PYTHON.split(stderr)
    if not earlier:
        return [], stderr
    threads, rest = from_faulthandler(dump)
    if (at := dump.find(b"Current thread 0x")) >= 0:
        threads, _ = from_faulthandler(dump[at:].partition(b"\n\n")[0] + b"\n")
    return threads[0] if threads else [], b"".join(earlier) + _PYTHONS_MODULES.sub(b"", rest)


def _take(kind: _Format, text: str) -> tuple[list[Call], str]:
    """The last backtrace of this kind, and the text without it."""
    start = next(reversed(list(re.finditer(kind.start, text))), None)
    if not start:
        return [], text
    patterns, at, calls = list(map(re.compile, kind.frames)), start.end(), []
    while found := next(filter(None, (each.match(text, at) for each in patterns)), None):
        calls.append(_call(found.groupdict("")))
        at = found.end()
    if not calls:
        return [], text
    end = re.compile(kind.end).match(text, at)
    rest = (
        text[: start.start()] + start.groupdict().get("keep", "") + text[end.end() if end else at :]
    )
    return _interrupted(calls) if kind.in_handler else _after_trampoline(calls), rest


def _call(parts: dict[str, str]) -> Call:
    address = parts.get("offset") or parts.get("address") or parts.get("inside") or "0"
    file, line = parts.get("file", ""), int(parts.get("line") or 0)
    return Call(
        parts.get("module") or parts.get("library", ""),
        int(address.replace("(nil)", "0"), 16),
        parts.get("symbol", ""),
        parts.get("function", "").strip("?") or parts.get("symbol", ""),
        file.strip("?"),
        line,
    )


def _after_trampoline(calls: list[Call]) -> list[Call]:
    """Without a handler's frames, which end with the one that returns from it."""
    for at, call in enumerate(calls[:_HANDLERS_DEPTH]):
        if "libc_start" in "".join(each.function for each in calls[at : at + 2]):
            break
        if (
            not call.function
            or call.function in ("killpg", "__restore_rt")
            or "sig" in call.function
        ):
            names = os.path.basename(call.module), call.file, call.function
            if any(map(_TRAMPOLINE.match, names)):
                return calls[at + 1 :]
    return calls


def _interrupted(calls: list[Call]) -> list[Call]:
    """But for the faulting frame, an address is that of the instruction after a call."""
    below = _after_trampoline(calls)
    exact = int(len(below) < len(calls))
    return below[:exact] + [call._replace(address=call.address - 1) for call in below[exact:]]
