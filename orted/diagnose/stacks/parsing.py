"""The output of py-spy, faulthandler, eu-stack and gdb, as frames with the outermost first.

What is the same in every program is left out: the C library's start, and pyrun's own. So is all
inside a call of MPI or of the rank API, where ranks that wait alike are found in different places.
"""

import json
import os
import re

import pyrun
from pyrun.orted.inside import orders
from pyrun.protocol.stacks import Frame

Threads = list[list[Frame]]  # The main one first.

_DEEPEST = 100
_INSIDE = os.path.dirname(orders.__file__) + "/"
_API = os.path.dirname(pyrun.__file__) + "/"
_IN_PYRUN = Frame("(in pyrun)")
_IN_PDB = Frame("(stopped in pdb)")
_SYSTEM_LIBRARIES = ("/usr/lib", "/lib")  # Their sources are of no help, and seldom at hand.
_MPI_CALL = re.compile(r"P?(MPI_[A-Z][a-z][a-z_]*)")

_DUMP_LINE = re.compile(
    rb"(?:Current thread|Thread) 0x[0-9a-f]+ (?:\[.*\] )?\(most recent call first\):\n"
    rb'|  File "(?P<file>.*)", line (?P<line>\d+|\?\?\?) in (?P<function>.*)\n'
    rb"|  (?:Garbage-collecting|<no Python frame>|<tstate is freed>|\.\.\.)\n"
)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_EU_FRAME = re.compile(
    r"^#\d+ +0x[0-9a-f]+ ?(?P<function>.*?)(?: ?- (?P<library>[/\[].*))?$"
    r"(?:\n {4}(?P<file>.+?):(?P<line>\d+)(?::\d+)?$)?",
    re.MULTILINE,
)
# With these, gdb prints its frames as below.
GDB_SETTINGS = "auto-load off", "debug-file-directory /dev/null", "print frame-arguments presence"
GDB_FRAME = re.compile(
    r"^#\d+ +(?:0x[0-9a-f]+ in )?(?P<function>.+?) \((?:\.\.\.)?\)"
    r"(?: at (?P<file>.+):(?P<line>\d+)| from (?P<library>.+))?$",
    re.MULTILINE,
)


def from_py_spy(output: str, pid: int) -> Threads:
    try:
        # It lists the newest first, and does not always learn a thread's id.
        threads = json.loads(output)[::-1]
        threads.sort(key=lambda each: each["os_thread_id"] != pid)
        return _python(
            [
                [Frame(each["name"], each["filename"], each["line"]) for each in thread["frames"]]
                for thread in threads
            ]
        )
    except (ValueError, LookupError, TypeError):
        return []


def from_faulthandler(stderr: bytes) -> tuple[Threads, bytes]:
    """The dump in a piece of stderr, and the rest of that piece, which is the rank's own."""
    threads: Threads = []
    rest, end = b"", 0
    for found in _DUMP_LINE.finditer(stderr):
        between, heading = stderr[end : found.start()], not found[0].startswith(b" ")
        if heading:
            rest += between.removesuffix(b"\n") if threads else between
            threads.append([])
        elif not threads or between:
            continue  # A traceback that the rank itself has printed.
        elif found["file"] is not None:
            line = int(found["line"]) if found["line"].isdigit() else 0
            threads[-1].append(Frame(_unescape(found["function"]), _unescape(found["file"]), line))
        end = found.end()
    return _python(threads[::-1]), rest + stderr[end:]


def from_eu_stack(output: str) -> Threads:
    return _native(list(_EU_FRAME.finditer(output)))


def from_gdb(output: str) -> Threads:
    return _native(list(GDB_FRAME.finditer(output)))


def _unescape(text: bytes) -> str:
    def letter(escape: re.Match[str]) -> str:
        return chr(min(int(escape[0][2:], 16), 0x10FFFF))

    return _ESCAPE.sub(letter, text.decode(errors="replace")).encode(errors="replace").decode()


def _python(threads: Threads) -> Threads:
    """Each thread comes with its innermost frame first."""
    if not threads or not (main := _users_part(threads[0])):
        return []
    others = dict.fromkeys(tuple(_users_part(thread)) for thread in threads[1:])
    return [main, *(list(other) for other in others if other not in ((), (_IN_PYRUN,)))]


def _users_part(innermost_first: list[Frame]) -> list[Frame]:
    frames: list[Frame] = []
    for frame in reversed(innermost_first[:_DEEPEST]):
        starts = frame.file.endswith(("<frozen runpy>", "/runpy.py")) or (
            frame.file.endswith("/threading.py")
            and frame.function.endswith(("_bootstrap", "_bootstrap_inner", "run"))
        )
        if frame.file == f"{_INSIDE}prompts.py":
            while frames and frames[-1].file.endswith(("/bdb.py", "/pdb.py")):
                frames.pop()
            return [*frames, _IN_PDB]
        if frame.file.startswith(_INSIDE) or (starts and not frames):
            continue
        if frames and frames[-1].file.startswith("<frozen importlib."):
            frames.pop()  # As in a traceback, unless it is the innermost call.
        if frame.file.startswith(_API) or "-packages/pyrun/" in frame.file:
            return frames or [_IN_PYRUN]
        frames.append(frame)
    return frames


def _native(innermost_first: list[re.Match[str]]) -> Threads:
    frames: list[Frame] = []
    for found in reversed(innermost_first[:_DEEPEST]):
        function, library = found["function"].partition("@")[0] or "??", found["library"] or ""
        call = _MPI_CALL.fullmatch(function)
        if call or os.path.basename(library).startswith("libmpi"):
            frames.append(Frame(call[1] if call else function, library))
            break
        if function == "main" or function.startswith("__libc_start"):
            frames.clear()
        frame = Frame(function, library)
        if found["file"] and not library.startswith(_SYSTEM_LIBRARIES):
            frame = Frame(function, found["file"], int(found["line"]))
        says_nothing = function == "??" and (frames[-1] == frame if frames else "/libc." in library)
        if not (function.startswith("__libc_start") or says_nothing):
            frames.append(frame)
    return [frames] if frames else []
