"""What the user's own modules do outside the process as they are imported.

Libraries look at the clock and make folders for their own ends, and are not watched for this. An
audit hook would see more, but could not be taken off the ranks again.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

WRITES = "writes a file"
_CLOCK, _FOLDER = "reads the clock", "makes or removes a file or folder"
# Whoever names a module in --preload accepts that these happen once.
DONE_ONCE = WRITES, _CLOCK, _FOLDER

_FUNCTIONS = {
    _CLOCK: "time time_ns monotonic perf_counter localtime gmtime strftime ctime "
    "datetime.now datetime.utcnow datetime.today date.today",
    _FOLDER: "mkdir rmdir remove unlink rename replace symlink link",
    "starts a program": "fork_exec posix_spawn posix_spawnp system fork",
    "uses a socket": "socket.bind socket.connect",
    "draws an id": "generate_time_safe",
    "takes a lock": "flock lockf",
    "redirects a stream": "dup2",
    "changes its CPUs or its priority": "sched_setaffinity nice setpriority",
    "sets a timer": "alarm setitimer",
}
_DEEDS = {name: deed for deed, names in _FUNCTIONS.items() for name in names.split()}
_MODULES = "time", "posix", "_posixsubprocess", "_uuid", "fcntl", "_signal", None  # None: methods.


class Tap:
    """Shows a function's arguments to `before`."""

    def __init__(self, original: Any, before: Callable[..., None]) -> None:
        self.original, self.before = original, before

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self.before(*args, **keywords)
        return self.original(*args, **keywords)


class Outside:
    """While it is on, `report` gets each deed, and `paths` all files and folders that are read."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.paths: set[str] = set()
        self._report, self._on = report, False
        looking = [(os, name, self._look) for name in ("stat", "lstat", "listdir", "scandir")]
        opening = [(module, "open", self._open) for module in (builtins, io)]
        self._taps = [(m, name, Tap(getattr(m, name), see)) for m, name, see in looking + opening]

    def switch(self, on: bool) -> None:
        if on == self._on:
            return
        self._on = on
        for module, name, tap in self._taps:
            if getattr(module, name) in (tap, tap.original):
                setattr(module, name, tap if on else tap.original)
        if sys.getprofile() in (None, self._profile):
            sys.setprofile(self._profile if on else None)

    def _profile(self, _frame: object, event: str, function: Any) -> None:
        deed = event == "c_call" and _DEEDS.get(function.__qualname__)
        if deed and function.__module__ in _MODULES:
            self._report(deed)

    def _open(self, file: object = None, mode: str = "r", *_: object, **__: object) -> None:
        if set(mode) & set("wax+") and self._on and not isinstance(file, int):
            self._report(WRITES)
        else:
            self._look(file)

    def _look(self, path: object = ".", *_: object, **__: object) -> None:
        if self._on and isinstance(path, (str, bytes, os.PathLike)):
            self.paths.add(os.path.abspath(os.fsdecode(path)))
