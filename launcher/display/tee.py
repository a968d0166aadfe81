"""A `tee` that reads our output, and the places that it writes to.

Ctrl-C and schedulers signal a whole pipeline, so tee dies just when the ranks begin to save. We
open its outputs while it lives, to go on writing to them in its place.
"""

import os
from contextlib import suppress

from pyrun.orted.inside.descendants import read_proc, stat_of, target_of

_STREAMS = 1, 2
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


def open_outputs_of_tees(command: int) -> dict[int, list[int]]:
    """For each of our streams that a tee reads, descriptors of all that it writes to.

    `command` is the pid that the user's shell started, which a deputy's is not.
    """
    outputs = {}
    for stream in _STREAMS:
        pipe = target_of(f"/proc/self/fd/{stream}")
        if pipe.startswith("pipe:") and (tee := _find_tee(pipe, command)):
            outputs[stream] = _open_outputs(tee)
    return {stream: descriptors for stream, descriptors in outputs.items() if descriptors}


def _find_tee(pipe: str, pid: int) -> int:
    """It is the child of a process that writes to the pipe, or of the shell above those."""
    while not (tee := _tee_below(pid, pipe)):
        writes = any(target_of(f"/proc/{pid}/fd/{stream}") == pipe for stream in _STREAMS)
        if not (writes and (fields := stat_of(pid))):
            break
        pid = int(fields[1])
    return tee


def _tee_below(pid: int, pipe: str) -> int:
    for child in map(int, read_proc(pid, f"task/{pid}/children").split()):
        if target_of(f"/proc/{child}/fd/0") == pipe:
            # For >(tee log), a subshell may stay in between.
            return child if read_proc(child, "comm") == b"tee\n" else _tee_below(child, pipe)
    return 0


def _open_outputs(tee: int) -> list[int]:
    """Its files, and last its stdout, which may be a pipe that raises."""
    words = os.fsdecode(read_proc(tee, "cmdline")).split("\0")[1:-1]
    named = (os.path.join(f"/proc/{tee}/cwd", word) for word in words if not word.startswith("-"))
    descriptors = []
    for path in *filter(os.path.isfile, named), f"/proc/{tee}/fd/1":
        with suppress(OSError):
            # Our other stream may go there too, and would write over what we had appended.
            ours = [each for each in _STREAMS if os.path.samestat(os.stat(path), os.fstat(each))]
            descriptors.append(os.dup(ours[0]) if ours else os.open(path, _APPEND))
    return descriptors
