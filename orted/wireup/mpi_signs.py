"""What a process shows of its MPI library: whether that has started, and whether it can reach us.

A loaded library proves nothing: PyTorch and HDF5 often load one and leave it unused.
"""

import os
import re
import struct
from collections.abc import Iterator

from pyrun.orted.inside.descendants import target_of
from pyrun.orted.system import procfs, programs
from pyrun.orted.system.python_command import is_python_name
from pyrun.protocol.record import Record

_MAX_PROCESSES = 16
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "busybox")
_WRAPPERS = (*_SHELLS, "sudo", "time", "timeout", "apptainer", "singularity", "starter", "bwrap")
_LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prte", "prun", "srun", "flux")

_LIBRARY = re.compile(r"/libmpi(ch|_(cray|gnu|intel|nvidia|amd|ibm)\w*)?(-\w+)?\.so[.\d]*$", re.M)
# MPI_Init makes these only when it knows the job's ranks, so after it has looked for a launcher.
_SEGMENT = re.compile(r"/dev/shm/(?:mpich_shm_|Intel_MPI_|sm_segment\.|vader_segment\.)\S+")
_OWN_PMIX_SERVER = "/pmix_dstor_"  # Ours shares no memory with the ranks.
# Of the library's zeroed data, MPI_Init fills 18 to 62 pages in Open MPI, MPICH and Intel MPI.
# MPI_Info_create, which may come before it, fills up to 11.
_PAGES_OF_INIT = 14
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PROGRAM_HEADER = struct.Struct("=I12xQ8xQQ8x")  # Type, address, and size in file and in memory.
_PT_LOAD = 1


class Signs(Record):
    """Of a process that has started MPI, or is an MPI program that could not reach us."""

    argv: list[str]
    cwd: str
    own: bool  # It is the rank's program, and not one of the commands of a script.
    lacks: str  # What its library needs to reach us; or nothing, for all we know.
    calls_init: bool = False  # Its executable does, if it gets that far.
    started: bool = False  # It has at least entered MPI_Init,
    wired: bool = False  # or is past the point at which it would have reached us.


def find_signs(root: int, command: list[str], forked: bool) -> Signs | None:
    """Looks at a rank's process and at those that it wraps. A `forked` rank was not executed, and
    the kernel shows the variables of its parent. This opens the program, and so is for a thread."""
    for pid, scripted in _wrapped(root):
        maps = procfs.read(f"/proc/{pid}/maps")
        if "/libmpi" not in maps and "/dev/shm/" not in maps:
            continue
        argv = procfs.read(f"/proc/{pid}/cmdline").split("\0")[:-1]
        own = pid == root or _ends_with(command, argv)
        if own or scripted:
            lacks = "" if forked and pid == root else _lacks(pid, "/libopen-pal" in maps)
            if signs := _signs(pid, maps, Signs(argv, _link(pid, "cwd"), own, lacks)):
                return signs
    return None


def find_segments(root: int) -> list[str]:
    """The files in shared memory that a rank would leave if it were killed."""
    maps = (procfs.read(f"/proc/{pid}/maps") for pid, _ in _wrapped(root))
    return _SEGMENT.findall("".join(maps))


def _wrapped(root: int) -> Iterator[tuple[int, bool]]:
    """Each process, and whether only shells and wrappers are above it.

    What a Python program or another launcher runs is its own business.
    """
    found = [(root, True)]
    for pid, scripted in found:
        name = os.path.basename(_link(pid, "exe")) or procfs.read(f"/proc/{pid}/comm").strip()
        if name.startswith(_LAUNCHERS):
            continue
        yield pid, scripted
        if not is_python_name(name):
            children = procfs.read(f"/proc/{pid}/task/{pid}/children").split()
            found += ((int(child), scripted and name in _WRAPPERS) for child in children)
            del found[_MAX_PROCESSES:]


def _ends_with(command: list[str], argv: list[str]) -> bool:
    if not 0 < len(argv) <= len(command):
        return False
    program, *arguments = command[-len(argv) :]
    return os.path.basename(program) == os.path.basename(argv[0]) and arguments == argv[1:]


def _lacks(pid: int, open_mpi: bool) -> str:
    text = procfs.read(f"/proc/{pid}/environ")
    if "\0\0" in text:
        return ""  # It has written its title over them.
    variables = dict(entry.partition("=")[::2] for entry in text.split("\0"))
    if not open_mpi and "PMI_PORT" in variables and "PMI_FD" not in variables:
        return "" if "PMI_ID" in variables else "the variable PMI_ID"
    if missing := [name for name in programs.needed_variables(open_mpi) if name not in variables]:
        return f"the variable {missing[0]}"
    if not open_mpi and not _link(pid, f"fd/{variables['PMI_FD']}").startswith("socket:"):
        return "the descriptor that PMI_FD names"
    return ""


def _signs(pid: int, maps: str, known: Signs) -> Signs | None:
    library = _LIBRARY.search(maps)
    wired = bool(_SEGMENT.search(maps) or (library and _OWN_PMIX_SERVER in maps))
    calls_init = bool(library) and programs.calls_mpi_init(f"/proc/{pid}/exe")
    started = wired
    if library and not wired and (calls_init or known.lacks):
        start = maps[maps.rfind("\n", 0, library.start()) + 1 :].partition("-")[0]
        started = _pages_in_use(pid, int(start, 16)) >= _PAGES_OF_INIT
    doomed = known.lacks and (calls_init or "/mpi4py/MPI." in maps)
    # A process that has ended meanwhile seems to lack everything.
    if not (started or doomed) or not _link(pid, "exe"):
        return None
    return known.replace(calls_init=calls_init, started=started, wired=wired)


def _pages_in_use(pid: int, library: int) -> int:
    """How many pages of a library's zeroed data (.bss) are zero no longer.

    That is all there is to see of MPICH 4 or Intel MPI with one rank: neither makes shared memory,
    and the second starts no thread.
    """
    try:
        with (
            open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
            open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap,
        ):
            head = os.pread(memory.fileno(), _PAGE, library)
            table, count = struct.unpack_from("=Q16xH", head, 32)
            headers = _PROGRAM_HEADER.iter_unpack(head[table:][: count * _PROGRAM_HEADER.size])
            loads = (each for each in headers if each[0] == _PT_LOAD)
            _, address, in_file, in_memory = max(loads, key=lambda each: each[3] - each[2])
            first, end = (-(-(library + address + size) // _PAGE) for size in (in_file, in_memory))
            entries = memoryview(os.pread(pagemap.fileno(), 8 * (end - first), 8 * first)).cast("Q")
            # To be present is not enough: one write may bring in a huge page.
            present = (page for page, entry in enumerate(entries, first) if entry >> 63)
            zero = bytes(_PAGE)
            return sum(os.pread(memory.fileno(), _PAGE, page * _PAGE) != zero for page in present)
    except (OSError, ValueError, OverflowError, struct.error):
        return 0


def _link(pid: int, name: str) -> str:
    return target_of(f"/proc/{pid}/{name}")
