"""Which of a rank's processes does its work, and what /proc says of that one."""

import os
from typing import NamedTuple

from pyrun.orted.inside.descendants import target_of
from pyrun.orted.system import procfs
from pyrun.orted.system.python_command import is_python_name

STOPPED = "stopped"
IN_THE_KERNEL = "blocked in the kernel"
_STATES = {"R": "running", "S": "sleeping", "T": STOPPED, "t": STOPPED, "D": IN_THE_KERNEL}
_WRAPPERS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "time", "timeout", "sudo")
_MOST_RELATIVES = 64


class Process(NamedTuple):
    pid: int
    program: str
    state: str
    python: bool
    mpi: bool


def worker_of(pid: int, children: dict[int, list[int]]) -> Process:
    """The topmost that is Python or uses MPI; or else the rank itself, seen through shells."""
    family, found = [pid], {}
    for each in family:
        process = found[each] = _describe(each)
        if process.python or process.mpi:
            return process
        family += children.get(each, ())
        del family[_MOST_RELATIVES:]
    while _name_of_executable(pid) in _WRAPPERS:
        if not (below := [each for each in children.get(pid, ()) if each in found]):
            break
        pid = max(below)  # Most likely the latest.
    return found[pid]


def status_of(pid: int) -> dict[str, str]:
    """The fields of /proc/PID/status; none if the process has ended."""
    pairs = (line.partition(":") for line in procfs.read(f"/proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in pairs}


def _describe(pid: int) -> Process:
    status = status_of(pid)
    state = _STATES.get(status.get("State", "X")[0], "exiting")
    # Reading the maps of a process that waits for a dead file server can block as well.
    maps = "" if state == IN_THE_KERNEL else procfs.read(f"/proc/{pid}/maps")
    program = os.fsencode(status.get("Name", "")).decode(errors="replace")
    python = is_python_name(_name_of_executable(pid) or program) or "/libpython3" in maps
    return Process(pid, program, state, python, "/libmpi" in maps)


def _name_of_executable(pid: int) -> str:
    return os.path.basename(target_of(f"/proc/{pid}/exe"))
