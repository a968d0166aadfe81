"""Reading the stdout and stderr of one job's ranks on this node, in whole lines and within credit.

Output is cut in chunks, never line by line. Without credit nothing is read, and the ranks block on
their pipes. The pipes sit in an epoll of their own, so that one call pauses a thousand.
"""

import asyncio
import fcntl
import os
import select
import time
from collections.abc import Callable

from pyrun.orted.system.scope import Scope
from pyrun.protocol.tree import OUTPUT_COST, RETURNED, STDERR, STDOUT

MAX_LINE = 1 << 20  # A longer one is released in pieces.
TAIL_SIZE = 1 << 14
_STDOUT_TAIL_SIZE = 1 << 11
_PATIENCE = 0.5  # For the rest of a line, in seconds of reading.
_TICK = 0.125
_PIPE_SIZE = 1 << 16
_MAX_LARGE_PIPES = 16  # The kernel counts them against a quota of the user's.
_READS_AT_ONCE = 64
_TERMINAL_READS = 32  # A pty holds as much as a pipe, but gives 4 KiB at a time.


class Stream:
    """One pipe or terminal of one rank."""

    def __init__(self, rank: int, number: int, descriptor: int, terminal: str = "") -> None:
        self.terminal = terminal  # The path of the rank's end, if it is a pty.
        self.rank = rank
        self.number = number
        self.descriptor = descriptor  # -1 after its end.
        self.read_size = _PIPE_SIZE
        self.partial = bytearray()  # What followed the last newline,
        self.age = self.silence = 0  # the ticks since it began, and since it last grew.
        self.tail = b""  # The last that it has had,
        self.tail_time = 0.0  # and when, by the monotonic clock.
        self.held: bytearray | None = None  # If set, it takes all that is read, until `resume`.


class OutputReader:
    def __init__(
        self,
        scope: Scope,
        emit: Callable[[Stream, bytes], None],
        on_end: Callable[[], None],
        window: int,
        on_printing: Callable[[], None],
        may_prompt: Callable[[int], bool],
    ) -> None:
        """`on_printing` is called now and then while an unfinished line grows.

        `may_prompt` says of a rank whether a line that it leaves unfinished is to be shown so.
        """
        self._scope = scope
        self._emit = emit
        self._on_printing = on_printing
        self._may_prompt = may_prompt
        self._on_end = on_end
        self._window = self._credit = window
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._streams: dict[int, Stream] = {}
        self._unfinished: set[Stream] = set()
        self._large_pipes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._reading = False
        self._finishing = False
        self._keep_up()

    def add(self, rank: int, number: int, descriptor: int, terminal: str = "") -> Stream:
        os.set_blocking(descriptor, False)
        self._epoll.register(descriptor, select.EPOLLIN)
        stream = self._streams[descriptor] = Stream(rank, number, descriptor, terminal)
        return stream

    def credit(self, size: int) -> None:
        self._credit += size
        # Credit may come from within `send`, and a read must not begin in the middle of another.
        self._scope.call_soon(self._keep_up)

    def send(self, stream: Stream, data: bytes) -> None:
        self._credit -= len(data) + OUTPUT_COST
        self._emit(stream, data)

    def drain(self, stream: Stream) -> None:
        """Read a failed rank's last words, whether or not there is credit for them."""
        for _ in range(_TERMINAL_READS if stream.terminal else 1):
            if stream.descriptor < 0 or not self._read(stream):
                break
        self._keep_up()

    def catch_up(self, stream: Stream) -> None:
        """Send at once what a rank has written so far, if there is credit for it."""
        while stream.descriptor >= 0 and self._credit > 0 and self._read(stream):
            pass
        if self._credit > 0:
            self._release(stream)
        self._keep_up()

    def resume(self, stream: Stream, data: bytes) -> None:
        """Stop holding a stream's output, and pass on `data` in place of what was held."""
        held, stream.held = stream.held, None
        if held is not None and data and stream.descriptor >= 0:
            self._take(stream, data)
            self._keep_up()

    def finish(self) -> None:
        """The job's processes are gone: send what is in the pipes, and wait for nothing more.

        An end of file might never come, if a rank handed its stdout to a process outside the job.
        """
        self._finishing = True
        self._keep_up()

    def close(self) -> None:
        if not self._epoll.closed:
            self._loop.remove_reader(self._epoll.fileno())
            self._epoll.close()
            if self._timer:
                self._timer.cancel()
            while self._streams:
                descriptor, stream = self._streams.popitem()
                os.close(descriptor)
                stream.descriptor = -1

    def _keep_up(self) -> None:
        if self._epoll.closed:
            return
        if self._finishing:
            for stream in list(self._streams.values()):
                while stream.descriptor >= 0 and self._credit > 0:
                    if not self._read(stream):
                        self._end(stream)
            if not self._streams:
                self.close()
                self._on_end()
                return
        if self._reading != (self._credit > 0):
            self._reading = not self._reading
            if self._reading:
                self._scope.add_reader(self._epoll.fileno(), self._read_ready)
            else:
                self._loop.remove_reader(self._epoll.fileno())
        if self._reading and self._unfinished and not self._timer:
            self._timer = self._scope.call_later(_TICK, self._tick)

    def _read_ready(self) -> None:
        for _ in range(_READS_AT_ONCE):
            # One at a time: epoll then takes the ranks in turn, wherever the credit runs out.
            ready = self._epoll.poll(0, 1) if self._credit > 0 else None
            if not ready:
                break
            self._read(self._streams[ready[0][0]])
        self._keep_up()

    def _read(self, stream: Stream) -> bool:
        """Returns False if nothing is there for now."""
        try:
            data = os.read(stream.descriptor, stream.read_size)
        except BlockingIOError:
            return False
        except OSError:  # A terminal's way to end.
            data = b""
        if not data:
            self._end(stream)
        elif stream.held is not None:
            stream.held += data
        else:
            self._take(stream, data)
        return True

    def _take(self, stream: Stream, data: bytes) -> None:
        size = TAIL_SIZE if stream.number == STDERR else _STDOUT_TAIL_SIZE
        end = _without_colours(data[-size:]) if stream.terminal else data[-size:]
        stream.tail, stream.tail_time = (stream.tail + end)[-size:], time.monotonic()
        if stream.number != STDERR and len(data) == _PIPE_SIZE == stream.read_size:
            self._enlarge(stream)
        cut = data.rfind(b"\n") + 1
        if stream.terminal and stream.number == STDERR and _is_bar(data):
            cut = len(data)
        if cut:
            whole = cut == len(data) and not stream.partial
            self.send(stream, data if whole else b"".join((stream.partial, memoryview(data)[:cut])))
            self._forget_partial(stream)
        if cut < len(data):
            stream.partial += memoryview(data)[cut:]
            stream.silence = 0
            self._unfinished.add(stream)
            if len(stream.partial) >= MAX_LINE:
                self._release(stream)

    def _enlarge(self, stream: Stream) -> None:
        """A rank that fills its pipe gets a larger one: fewer wake-ups save a fifth of the time."""
        if self._large_pipes < _MAX_LARGE_PIPES and stream.number == STDOUT:
            self._large_pipes += 1
            try:
                size = min(self._window // 2, MAX_LINE)
                stream.read_size = fcntl.fcntl(stream.descriptor, fcntl.F_SETPIPE_SZ, size)
            except OSError:
                pass

    def _tick(self) -> None:
        """Release prompts and progress bars. Time without credit does not count."""
        self._timer = None
        if any(not stream.silence for stream in self._unfinished):
            self._on_printing()
        for stream in list(self._unfinished):
            if self._credit <= 0:
                break
            stream.age += 1
            stream.silence += 1
            if stream.silence * _TICK > _PATIENCE:
                if not self._read(stream):
                    self._fall_silent(stream)
            elif stream.age * _TICK > _PATIENCE and b"\r" in stream.partial:
                self._release(stream)
        self._keep_up()

    def _fall_silent(self, stream: Stream) -> None:
        if stream.number == RETURNED or b"\r" in stream.partial or self._may_prompt(stream.rank):
            self._release(stream)
        else:  # Another rank's output would land in the middle of the line.
            self._unfinished.discard(stream)

    def _release(self, stream: Stream) -> None:
        if stream.partial:
            self.send(stream, bytes(stream.partial))
            self._forget_partial(stream)

    def _forget_partial(self, stream: Stream) -> None:
        stream.partial.clear()
        stream.age = 0
        self._unfinished.discard(stream)

    def _end(self, stream: Stream) -> None:
        if stream.held:
            self._take(stream, bytes(stream.held))
        self._release(stream)
        del self._streams[stream.descriptor]
        self._epoll.unregister(stream.descriptor)
        os.close(stream.descriptor)
        stream.descriptor = -1


def _without_colours(data: bytes) -> bytes:
    """Programs colour what they write to a terminal, and the tail is searched for a cause."""
    import re

    return re.sub(rb"\x1b\[[0-9;]*m", b"", data)


def _is_bar(data: bytes) -> bool:
    """Whether it ends with a progress bar, or with the move back from one. Those cannot wait."""
    return b"\r" in data.rpartition(b"\n")[2] or data.endswith(b"\x1b[A")


def open_terminal(rows: int, columns: int) -> tuple[int, int]:
    """Like os.pipe, but the rank sees a terminal, and so flushes each line."""
    import termios
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs, termios.TCSANOW)  # Or each \n would arrive as \r\n.
    termios.tcsetwinsize(theirs, (rows & 0xFFFF, columns & 0xFFFF))
    return ours, theirs
