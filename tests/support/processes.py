"""Processes as /proc shows them. A zombie counts as gone: reaping it is up to init."""

import os
import signal
from contextlib import suppress
from pathlib import Path


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _stat(pid):
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def state(pid):
    """The letter that ps shows (R, S, T...), or None if the process is gone."""
    fields = _stat(pid)
    return fields[0] if fields and fields[0] not in "ZX" else None


def alive(pid):
    return state(pid) is not None


def parent(pid):
    return int(_stat(pid)[1])


def argv(pid):
    return [os.fsdecode(word) for word in _read(pid, "cmdline").split(b"\0")[:-1]]


def environ(pid):
    """The NAME=VALUE entries that the process started with, as bytes."""
    return _read(pid, "environ").split(b"\0")[:-1]


def memory(pid):
    """Bytes in use, with shared pages divided among their users (PSS)."""
    lines = _read(pid, "smaps_rollup").splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(b"Pss:"))


def with_variable(name, value):
    """The live processes that started with this variable in their environment."""
    entry = f"{name}={value}".encode()
    pids = (int(pid) for pid in os.listdir("/proc") if pid.isdigit())
    return [pid for pid in pids if entry in environ(pid) and alive(pid)]


def describe(pids):
    return "\n".join(f"{pid} {state(pid)} {' '.join(argv(pid))[:200]}" for pid in pids)


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def name(pid):
    return _read(pid, "comm").decode().strip()
