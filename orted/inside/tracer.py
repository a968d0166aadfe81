"""--backtrace: `tracer.py SOCKET RANK PATH ARGV...` becomes the rank's program, with a watcher.

The program keeps this pid, and so its parent, its process group and its exit status. The watcher is
no child of it, and has none of its descriptors. It follows all the program's threads and children
by ptrace, and passes each signal on. At a fault, it first sends the daemon the stack of that thread
(diagnose/crash/traces.py). This needs nothing of the program: no handler, no dynamic linking, and
no room on its stack. If the watcher dies, the program goes on.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import os
import sys
import time
from ctypes import byref, c_bool, c_char_p, c_int, c_long, c_uint64, c_void_p

NAME = "pyrun-tracer"
STEP_ASIDE, COME_BACK = 62, 63  # Signals, for a debugger that needs the program for a while.
_ASIDE, _LOOK = 15.0, 0.1  # Seconds. After the first, we come back unasked once it is free.
_CONT, _DETACH, _SEIZE, _LISTEN = 7, 17, 0x4206, 0x4208
_FOLLOW = 0x2 | 0x4 | 0x8 | 0x10  # PTRACE_O_TRACEFORK, VFORK, CLONE and EXEC.
_EVENT_EXEC, _EVENT_STOP = 4, 128
_WALL = 0x40000000
_PR_SET_NAME, _PR_SET_PTRACER = 15, 0x59616D61
_FAULTS = {
    *(_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL),
    *(_signal.SIGABRT, _signal.SIGTRAP, _signal.SIGSYS),
}
_HEAD = 1 << 18  # An executable names its libraries and their symbols near its start.
_DEEPEST = 100
_MOST_HANDLED = 16  # Java and Julia fault on purpose, all the time.
_PATIENCE = 5.0  # Seconds, for a daemon that is too busy to take a message.
_FORBIDDEN = (
    "--backtrace could not watch it: {}. End any debugger that does, or allow ptrace: "
    "sysctl kernel.yama.ptrace_scope=1, or --cap-add SYS_PTRACE for a container."
)
_NO_LIBDW = "For the calls that led there, install libdw (of elfutils) on its host."

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [c_long] * 4

_Frame = tuple[str, int, str]  # A module, an address in its file, and a symbol.


def main(address: str, rank: str, path: str, *argv: str) -> None:
    program = os.getpid()
    (from_watcher, to_program), (from_program, to_watcher) = os.pipe(), os.pipe()
    try:
        middle = os.fork()
    except OSError as error:
        sys.exit(f"pyrun: --backtrace cannot start its watcher: {error.strerror}.")
    if not middle:
        try:
            os.setpgid(0, 0)  # The rank's signals are not for us.
            if not os.fork():
                os.close(to_watcher)
                os.write(to_program, b"%d" % os.getpid())
                os.read(from_program, 1)
                _Watcher(address, int(rank), program).run(to_program)
        finally:
            os._exit(0)
    os.close(to_program)
    os.waitpid(middle, 0)
    _libc.prctl(_PR_SET_PTRACER, c_long(int(os.read(from_watcher, 32) or 0)))  # For Yama.
    os.close(to_watcher)
    os.read(from_watcher, 1)
    _become(path, argv)


def _become(path: str, argv: tuple[str, ...]) -> None:
    """Undo what Python's start did: it ignores two signals, and may set LC_CTYPE."""
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    with open("/proc/self/environ", "rb") as file:
        variables = file.read().split(b"\0")[:-1]
    words = list(map(os.fsencode, argv))
    arrays = ((c_char_p * (len(each) + 1))(*each) for each in (words, variables))
    _libc.execvpe(os.fsencode(path), *arrays)  # It gives a script without #! to the shell.
    print(f"pyrun: Cannot run {argv[0]}: {os.strerror(ctypes.get_errno())}.", file=sys.stderr)
    sys.exit(126)


class _Watcher:
    def __init__(self, address: str, rank: int, program: int) -> None:
        self._address, self._rank, self._program = address, rank, program
        self._handled = 0
        self._last: tuple[int, int, list[_Frame]] = 0, 0, []  # A thread, its signal and its stack.

    def run(self, ready: int) -> None:
        _libc.prctl(_PR_SET_NAME, NAME.encode())
        for number in _signal.valid_signals() - _FAULTS - {_signal.SIGKILL, _signal.SIGSTOP}:
            # A scheduler may signal all of a job's processes.
            _signal.signal(
                number, _signal.SIG_DFL if number == _signal.SIGCHLD else _signal.SIG_IGN
            )
        _signal.pthread_sigmask(_signal.SIG_BLOCK, {_signal.SIGCHLD, STEP_ASIDE, COME_BACK})
        os.chdir("/")
        if not _seize(self._program):
            self._tell(0, False, [], _FORBIDDEN.format(os.strerror(ctypes.get_errno()).lower()))
            return
        for number in {*map(int, os.listdir("/proc/self/fd"))} - {ready}:
            _libc.close(number)
        os.close(ready)
        while self._follow() and self._step_aside():
            pass

    def _follow(self) -> bool:
        """Until we are asked to step aside; or, with False, until the program has ended."""
        while True:
            try:
                thread, status = os.waitpid(-1, _WALL | os.WNOHANG)
            except ChildProcessError:
                return False
            if not thread:
                if _signal.sigwait({_signal.SIGCHLD, STEP_ASIDE}) == STEP_ASIDE:
                    return True
            elif os.WIFSTOPPED(status):
                self._pass_on(thread, os.WSTOPSIG(status), status >> 16)
            elif thread == self._program:
                return False  # What it has left running is no longer watched.

    def _step_aside(self) -> bool:
        """A thread has one tracer at a time. Our exit frees them all, and our child takes over."""
        if os.fork():
            return False
        back_at = time.monotonic() + _ASIDE
        while os.path.exists(f"/proc/{self._program}"):
            if _signal.sigtimedwait({COME_BACK}, _LOOK):
                back_at = 0
            if time.monotonic() > back_at and _seize(self._program):
                return True
        return False

    def _pass_on(self, thread: int, number: int, event: int) -> None:
        if event == _EVENT_STOP and number != _signal.SIGTRAP:
            _libc.ptrace(_LISTEN, thread, 0, 0)  # Ctrl-Z: it stays stopped until SIGCONT.
            return
        if event == _EVENT_EXEC and _checks_for_leaks(thread):
            _libc.ptrace(_DETACH, thread, 0, 0)
            return
        if not event and number in _FAULTS:
            try:
                self._fault(thread, number)
            except (OSError, ValueError):
                pass  # It has been killed meanwhile.
        _libc.ptrace(_CONT, thread, 0, 0 if event else number)

    def _fault(self, thread: int, number: int) -> None:
        """A handled one counts too, for many a handler prints a line and exits."""
        masks = (line for line in _read(thread, "status") if line.startswith(("SigCgt", "SigIgn")))
        handled = any(int(line.split()[1], 16) >> (number - 1) & 1 for line in masks)
        self._handled += handled
        if handled and self._handled > _MOST_HANDLED:
            if self._last[2]:
                self._last = 0, 0, []
                self._tell(0, True, [], "")
            return
        try:
            found, note = _unwind(thread), ""
        except OSError:
            found, note = [], _NO_LIBDW
        found = found or [(int(_read(thread, "syscall")[0].split()[-1], 16), "")]
        frames = _in_modules(thread, found)
        last_thread, last_number, last = self._last
        if thread == last_thread and last and last[0] in frames[1:]:
            number, frames = last_number, last  # Its handler has raised a signal in turn.
        self._last = thread, number, frames
        self._tell(number, handled, frames, note)

    def _tell(self, number: int, handled: bool, frames: list[_Frame], note: str) -> None:
        import json

        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            line.settimeout(_PATIENCE)
            line.connect(f"\0{self._address}")
            line.send(json.dumps([self._rank, number, handled, frames, note]).encode())
        finally:
            line.close()


def _seize(pid: int) -> bool:
    """With the threads and children that it has by now."""
    if _libc.ptrace(_SEIZE, pid, 0, _FOLLOW):
        return False
    try:
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            _libc.ptrace(_SEIZE, thread, 0, _FOLLOW)
            for child in "".join(_read(pid, f"task/{thread}/children")).split():
                _seize(int(child))
    except OSError:
        pass  # One of them has just ended.
    return True


def _checks_for_leaks(pid: int) -> bool:
    """LeakSanitizer fails a program that is traced. Such a one reports its crashes itself."""
    try:
        with open(f"/proc/{pid}/exe", "rb", buffering=0) as file:
            head = file.read(_HEAD)
    except OSError:
        return False
    return any(name in head for name in (b"\0__asan_init\0", b"\0__lsan_init\0", b"\0liblsan.so"))


def _read(thread: int, name: str) -> list[str]:
    with open(f"/proc/{thread}/{name}", "rb") as file:
        return os.fsdecode(file.read()).splitlines()


def _in_modules(thread: int, found: list[tuple[int, str]]) -> list[_Frame]:
    spans, starts = [], dict[str, int]()
    for line in _read(thread, "maps"):
        span, _, offset, _, _, *name = line.split(None, 5)
        low, high = (int(each, 16) for each in span.split("-"))
        if name and name[0].startswith("/"):
            if not int(offset, 16):
                starts.setdefault(name[0], low)
            spans.append((low, high, name[0]))
    frames = []
    for address, symbol in found:
        module = next((name for low, high, name in spans if low <= address < high), "")
        shift = starts.get(module, 0) if module and _is_movable(module) else 0
        frames.append((module, address - shift, symbol))
    return frames


def _is_movable(module: str) -> bool:
    try:
        with open(module, "rb", buffering=0) as file:
            return int.from_bytes(file.read(18)[16:], sys.byteorder) != 2  # ET_EXEC
    except OSError:
        return True


def _unwind(thread: int) -> list[tuple[int, str]]:
    """Each frame's symbol, and an address inside its instruction. OSError if there is no libdw."""
    libdw = ctypes.CDLL("libdw.so.1")
    libdw.dwfl_begin.restype = libdw.dwfl_addrmodule.restype = c_void_p
    libdw.dwfl_module_addrname.restype = c_char_p
    # Separate debug files are slow to unpack, and libdw would look for them on the network.
    no_debug_file = ctypes.CFUNCTYPE(c_int)(lambda: -1)
    finders = (
        ctypes.cast(each, c_void_p) for each in (libdw.dwfl_linux_proc_find_elf, no_debug_file)
    )
    callbacks = (c_void_p * 4)(*finders)
    session = c_void_p(libdw.dwfl_begin(callbacks))
    found: list[tuple[int, str]] = []

    def take(frame: int, _: None) -> bool:
        address, exact = c_uint64(), c_bool()
        if not libdw.dwfl_frame_pc(c_void_p(frame), byref(address), byref(exact)):
            return True
        address.value -= not exact.value
        module = c_void_p(libdw.dwfl_addrmodule(session, address))
        symbol = libdw.dwfl_module_addrname(module, address) if module else None
        found.append((address.value, os.fsdecode(symbol or b"")[:500]))
        return len(found) >= _DEEPEST

    libdw.dwfl_linux_proc_report(session, thread)
    libdw.dwfl_report_end(session, None, None)
    if not libdw.dwfl_linux_proc_attach(session, thread, True):
        each_frame = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(take)
        libdw.dwfl_getthread_frames(session, thread, each_frame, None)
    libdw.dwfl_end(session)
    return found


if __name__ == "__main__":
    main(*sys.argv[1:])
