"""Adopting, finding and ending the processes below this one, however they have detached."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` imports enum.
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_COMMAND = 60
# Our own scripts, which stand on the command lines of ranks and of what they fork.
_FORK_SERVER = b"/inside/warm/boot.py"
_RUNNER = b"/inside/startup/main.py"
PATIENCE = 5.0  # For a process that is stuck in the kernel, or that we may not signal.


def become_subreaper(name: bytes) -> None:
    """Have orphans below us become our children and not init's, and show as `name` in ps."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    prctl(_PR_SET_NAME, name)


def read_proc(pid: int, name: str) -> bytes:
    """One of a process's files in /proc; nothing if it has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(1 << 13)
    except OSError:
        return b""


def stat_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on; none if it has gone."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def target_of(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def command_of(pid: int) -> str:
    """Enough of its command line for a person to recognise it."""
    program, *args = read_proc(pid, "cmdline").rstrip(b"\0").split(b"\0")
    args = [each for each in args if not each.endswith(_RUNNER)]
    if any(each.endswith(_FORK_SERVER) for each in args):
        args = [b"(forked by a rank)"]
    text = b" ".join(b" ".join([os.path.basename(program), *args]).split()).decode(errors="replace")
    return text if len(text) <= _LONGEST_COMMAND else text[: _LONGEST_COMMAND - 3] + "..."


def commands_of(pids: Collection[int]) -> list[str]:
    """One that has exited has no command line, and is left out."""
    return list(filter(None, map(command_of, pids)))


def send_signal(pid: int, number: int) -> bool:
    """Returns whether the process, or with a minus the group, was there."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        if fields := stat_of(int(entry)):
            children.setdefault(int(fields[1]), []).append(int(entry))
    return children


def family(*roots: int) -> list[int]:
    """Some processes, and then all below them."""
    pids, children = list(roots), children_by_parent()
    for pid in pids:
        pids += children.pop(pid, ())
    return pids


def kill_once(spare: Collection[int] = ()) -> list[int]:
    """Send SIGKILL to all below this subreaper, but for some children and what is below those."""
    children = children_by_parent()
    doomed = [pid for pid in children.get(os.getpid(), ()) if pid not in spare]
    for pid in doomed:
        doomed += children.pop(pid, ())
        send_signal(pid, _signal.SIGKILL)
    return doomed


def is_gone(pid: int) -> bool:
    """Reaps a process that has been killed, if it is dead and has become our child."""
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return not stat_of(pid)


def kill_descendants() -> bool:
    """Kill and reap all below this subreaper. Returns whether all of them died."""
    deadline = time.monotonic() + PATIENCE
    while doomed := kill_once():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
        for pid in doomed:
            is_gone(pid)
    return True
