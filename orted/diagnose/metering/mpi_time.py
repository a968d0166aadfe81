"""How much of a thread's CPU time passes in its MPI library.

MPI libraries spin while they wait, so a rank that waits uses as much CPU as the one that it waits
for. The kernel's perf events tell them apart: a timer notes where the thread is, in a ring that we
read. Unlike ptrace, that neither stops the thread, nor interrupts its calls, nor bars a debugger.
"""

import ctypes
import errno
import mmap
import os
import re
import struct
import weakref
from bisect import bisect_right
from enum import Enum, auto

from pyrun.orted.system import procfs
from pyrun.orted.system.elf import symbol_addresses

# The number of perf_event_open, and the registers that may point at code, as a mask. The program
# counter is the highest. On ARM a function that calls no other keeps its caller in a register.
_MACHINES = {"x86_64": (298, 1 << 8), "aarch64": (241, 1 << 30 | 1 << 32)}
_ATTRIBUTES = struct.Struct("IIQQQQQ32xQI12x")  # perf_event_attr, as of Linux 3.19.
_SOFTWARE, _TASK_CLOCK = 1, 1
_COUNT_REGISTERS_AND_STACK = 1 << 4 | 1 << 12 | 1 << 13
_EXCLUDE_KERNEL = 1 << 5
_CLOSE_ON_EXEC = 1 << 3
_SAMPLE = 9
_HEAD, _TAIL = 1024, 1032  # Their places in the ring's first page.
_RING = 1 << 16
_STACK = 512  # Bytes: enough to find who has called the C library.
_NEAR = 14  # Words. The frames of a wait in MPI take more, and those that read the clock fewer.
_CLOCK_FRAME = 22  # Words, at most.
_WTIME_SIZE = 0x80  # Bytes of code.

_MPI = re.compile(
    r"(mca_|lib(mpi|pmpi|open-pal|open-rte|mca_|pmi|event|uc[cmpst]\b|uc[ct]_|fabric|psm|hcoll"
    r"|ibverbs|mlx\d|efa\b|cxi\b|xpmem|\w+-fi\b))"
)
_START_OF_LIBMPI = re.compile(r"(\w+)-\w+ \S+ 0+ \S+ \d+ +(/.*/libmpi[^/]*)")
_SYSTEM = re.compile(r"(lib(c|pthread|rt)[.-]|ld-)")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class _Code(Enum):
    OWN = auto()
    MPI = auto()
    SYSTEM = auto()  # It works for whoever has called it.
    CLOCK = auto()  # Likewise.


def has_mpi(pid: int) -> bool:
    return "/libmpi" in procfs.read(f"/proc/{pid}/maps")


def explain(error: OSError) -> str:
    if error.errno in (errno.EACCES, errno.EPERM):
        return (
            "perf events are not allowed there: that takes `sysctl kernel.perf_event_paranoid=2`, "
            "and --cap-add PERFMON for a container"
        )
    return f"perf events do not work there ({error.strerror})"


class MpiTime:
    """Of a process's main thread, from now on. It holds no descriptor."""

    def __init__(self, pid: int, period: float, wtimes: dict[str, int]) -> None:
        """`wtimes` remembers for all ranks where MPI_Wtime is in each library."""
        self.pid, self.period = pid, period
        self._wtimes, self._wtime = wtimes, range(0)
        self._seconds = 0.0
        self._clock = 0  # The thread's CPU time at the last sample, in nanoseconds.
        self._bounds: list[int] = []  # Where each piece of code begins, and where it ends.
        self._kinds: list[_Code | None] = [None]  # What lies before each bound, and after the last.
        if not (machine := _MACHINES.get(os.uname().machine)):
            raise OSError(errno.ENOSYS, "pyrun does not know this kind of CPU")
        self._registers = machine[1].bit_count()
        try:
            self._ring = _open_ring(pid, period, *machine, 0)
        except PermissionError:  # Few users may watch the kernel.
            self._ring = _open_ring(pid, period, *machine, _EXCLUDE_KERNEL)
        size = ctypes.c_size_t(mmap.PAGESIZE + _RING)
        weakref.finalize(self, _libc.munmap, ctypes.c_void_p(self._ring), size)
        self._read_map()

    def seconds(self) -> float:
        """So far. The ring outlasts the process. It must be read before it has 100 samples."""
        data, offset, map_is_new = memoryview(self._take()).cast("Q"), 0, False
        while offset < len(data):
            kind, size = data[offset] & 0xFFFFFFFF, data[offset] >> 48
            sample, offset = data[offset + 1 : offset + size // 8], offset + size // 8
            if kind != _SAMPLE or not sample[1]:
                continue
            clock, _, *registers = sample[: 2 + self._registers]
            place, *callers = reversed(registers)
            if not map_is_new and not self._code_at(place):
                map_is_new = True
                self._read_map()
            stack = sample[3 + self._registers : -1][: sample[-1] // 8]
            # A sample stands for all the time since the last: those in the kernel may be left out.
            if self._is_mpi(place, callers, stack):
                self._seconds += (clock - self._clock) / 1e9
            self._clock = clock
        return self._seconds

    def _is_mpi(self, place: int, callers: list[int], stack: memoryview) -> bool:
        code = self._code_at(place)
        if code in (_Code.OWN, None):
            return False
        if code is _Code.CLOCK:  # The C library has called it, and its own frame tells nothing.
            kinds = enumerate(map(self._code_at, stack[:_CLOCK_FRAME]))
            stack = stack[max((at for at, kind in kinds if kind is _Code.SYSTEM), default=0) :]
        near = [place, *callers, *stack[:_NEAR]]
        if any(map(self._wtime.__contains__, near)):  # To poll the time is not to wait for others.
            return False
        if code is _Code.CLOCK:  # Frames have gaps, with addresses from earlier calls in them.
            return _Code.OWN not in map(self._code_at, near)
        found = map(self._code_at, (place, *callers, *stack))
        return next((each for each in found if each in (_Code.OWN, _Code.MPI)), None) is _Code.MPI

    def _code_at(self, address: int) -> _Code | None:
        return self._kinds[bisect_right(self._bounds, address)]

    def _take(self) -> bytes:
        head = ctypes.c_uint64.from_address(self._ring + _HEAD).value
        tail = ctypes.c_uint64.from_address(self._ring + _TAIL)
        start, size, data = tail.value % _RING, head - tail.value, self._ring + mmap.PAGESIZE
        first = min(size, _RING - start)
        taken = ctypes.string_at(data + start, first) + ctypes.string_at(data, size - first)
        tail.value = head
        return taken

    def _read_map(self) -> None:
        bounds: list[int] = []
        kinds: list[_Code | None] = [None]
        for line in procfs.read(f"/proc/{self.pid}/maps").splitlines():
            if "xp " in line:
                bounds += (int(each, 16) for each in line.partition(" ")[0].split("-"))
                kinds += _kind_of(line), None
            if not self._wtime and (library := _START_OF_LIBMPI.fullmatch(line)):
                self._find_wtime(int(library[1], 16), library[2])
        if bounds:  # Or it has ended.
            self._bounds, self._kinds = bounds, kinds

    def _find_wtime(self, start: int, path: str) -> None:
        if path not in self._wtimes:
            found = symbol_addresses(f"/proc/{self.pid}/root{path}", {"MPI_Wtime"})
            self._wtimes[path] = found.get("MPI_Wtime", 0)
        if offset := self._wtimes[path]:
            self._wtime = range(start + offset, start + offset + _WTIME_SIZE)


def _kind_of(mapping: str) -> _Code:
    if mapping.endswith("[vdso]"):
        return _Code.CLOCK
    name = mapping.rpartition("/")[2]
    if ".so" in name and _MPI.match(name):
        return _Code.MPI
    return _Code.SYSTEM if _SYSTEM.match(name) else _Code.OWN


def _open_ring(pid: int, period: float, call: int, registers: int, flags: int) -> int:
    attributes = _ATTRIBUTES.pack(
        *(_SOFTWARE, _ATTRIBUTES.size, _TASK_CLOCK, round(period * 1e9)),
        *(_COUNT_REGISTERS_AND_STACK, 0, flags, registers, _STACK),
    )
    any_cpu = no_group = -1
    arguments = map(ctypes.c_long, (pid, any_cpu, no_group, _CLOSE_ON_EXEC))
    descriptor = _checked(_libc.syscall(ctypes.c_long(call), attributes, *arguments))
    try:  # Python's own mmap would keep a descriptor for each rank.
        size, access = ctypes.c_size_t(mmap.PAGESIZE + _RING), mmap.PROT_READ | mmap.PROT_WRITE
        return _checked(
            _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
        )
    finally:
        os.close(descriptor)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
