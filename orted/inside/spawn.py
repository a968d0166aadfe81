"""Starting one job's ranks, in a shepherd.

posix_spawn is ten times cheaper than fork, but cannot set a directory, umask, limit, CPU mask or
memory policy. A child inherits all of these, so the shepherd takes them on itself first.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ALL_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}


class Unstartable(Exception):
    """Its arguments are "directory", "memory", "program" or "interpreter", and an errno."""


class Forked(BaseException):
    """Raised in a rank that a spawner has forked, to carry it out of the shepherd's code."""


class Spawner:
    """Made from a job's settings; `restore` undoes them.

    "apps" has (argv, directory, environment) by app; "umask"; "limits" has (soft, hard or None) by
    resource; "niceness", or None; "mem_bind"; "local_rank_at", by app; "wrapped", by rank, the
    argv of those that do not start with their app's; and "gate", a command through which the ranks
    in "gated" start.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.apps = settings["apps"]
        self.reusable = True
        self._local_rank_at = settings["local_rank_at"]
        self._wrapped = settings["wrapped"]
        self._gate: list[bytes] = settings["gate"]
        self._gated: list[int] = settings["gated"]
        self._mem_bind = settings["mem_bind"]
        self._own_cpus = self._cpus = tuple(sorted(os.sched_getaffinity(0)))
        self._memory_cpus: tuple[int, ...] | None = None
        self._own_limits: dict[int, tuple[int, int]] = {}
        self._app = -1
        self._command: tuple[bytes, list[bytes]] = b"", []
        os.umask(settings["umask"])
        for number, (soft, hard) in settings["limits"].items():
            self._limit(number, soft, hard)
        niceness = settings["niceness"]
        if niceness is not None and niceness > os.getpriority(os.PRIO_PROCESS, 0):
            os.setpriority(os.PRIO_PROCESS, 0, niceness)
            self.reusable = False  # Only root may go back.

    def spawn(
        self,
        app: int,
        variables: dict[bytes, bytes],
        cpus: tuple[int, ...] | None,
        descriptors: list[tuple[int, int]],
        rank: int = -1,
    ) -> int:
        """Start a rank, with each (descriptor, number) pair in place, and return its pid."""
        if app != self._app or self._wrapped:
            self._enter(app, self._wrapped.get(rank))
        try:
            self._bind(cpus or self._own_cpus)
            self._bind_memory(self._cpus if self._mem_bind else None)
            return self.start({**self.apps[app][2], **variables}, descriptors)
        except OSError as error:
            found = error.errno == errno.ENOENT and os.path.exists(self._command[0])
            raise Unstartable("interpreter" if found else "program", error.errno) from None
        except ValueError:  # A NUL in an argument, or "=" in a variable's name.
            raise Unstartable("program", errno.EINVAL) from None

    def start(self, environment: dict[bytes, bytes], descriptors: list[tuple[int, int]]) -> int:
        path, argv = self._command
        own = argv
        if at := self._local_rank_at.get(self._app):
            own = list(argv)
            own[at] += environment[b"PYRUN_LOCAL_RANK"]
        if self._gated and int(environment[b"PYRUN_RANK"]) in self._gated:
            path, own = self._gate[0], [*self._gate, path, *own]
        try:
            return os.posix_spawn(
                path,
                own,
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in descriptors],
                setpgroup=0,  # Never a session: after setsid a rank would ignore SIGTSTP.
                setsigdef=_ALL_SIGNALS,
                setsigmask=(),
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC or not _is_text(path):
                raise
        self._command = b"/bin/sh", [b"sh", path, *argv[1:]]  # A script without #!, as in execvp.
        return self.start(environment, descriptors)

    def restore(self) -> None:
        os.chdir("/")
        self._bind(self._own_cpus)
        self._bind_memory(None)
        if self.reusable:
            for number, limits in self._own_limits.items():
                resource.setrlimit(number, limits)

    def _enter(self, app: int, wrapped: list[bytes] | None = None) -> None:
        argv, directory, environment = self.apps[app]
        argv = wrapped or argv
        try:
            os.chdir(directory)
        except (OSError, ValueError) as error:
            raise Unstartable("directory", getattr(error, "errno", errno.EINVAL)) from None
        self._command = find_program(argv[0], environment.get(b"PATH", os.defpath.encode())), argv
        self._app = app

    def _bind(self, cpus: tuple[int, ...]) -> None:
        if cpus != self._cpus:
            os.sched_setaffinity(0, cpus)
            self._cpus = cpus

    def _bind_memory(self, cpus: tuple[int, ...] | None) -> None:
        if cpus != self._memory_cpus:
            from .memory_policy import bind_memory

            try:
                bind_memory(cpus)
            except OSError as error:
                raise Unstartable("memory", error.errno) from None
            self._memory_cpus = cpus

    def _limit(self, number: int, soft: int, hard: int | None) -> None:
        try:
            own = resource.getrlimit(number)
        except ValueError:
            return  # This host has no such limit.
        if own == (soft, hard) or (number == resource.RLIMIT_NOFILE and 0 <= soft < 4):
            return  # No caller can run with so few descriptors, and neither could we.
        hard = own[1] if hard is None else min(hard, own[1], key=_size)
        wanted = min(soft, hard, key=_size), hard
        if wanted != own:
            resource.setrlimit(number, wanted)
            self._own_limits[number] = own
            self.reusable &= hard == own[1]  # A hard limit never goes up again.


def find_program(name: bytes, search_path: bytes, directory: bytes = b"") -> bytes:
    """Look along the job's PATH, not ours, and last in the directory, as mpirun does."""
    if b"/" in name:
        return name
    if b"\0" in name + search_path + directory:
        raise Unstartable("program", errno.EINVAL)
    trouble = errno.ENOENT
    for folder in [*search_path.split(b":"), b"."]:
        path = (
            os.path.join(directory, folder, name) if directory else (folder or b".") + b"/" + name
        )
        if os.access(path, os.F_OK) and os.path.isfile(path):  # A miss raises nothing.
            if os.access(path, os.X_OK):
                return path
            trouble = errno.EACCES
    raise Unstartable("program", trouble)


def _is_text(path: bytes) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(80)


def _size(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit
