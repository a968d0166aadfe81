"""The end of the folder that holds a job's shipped files. Ranks may have written results there."""

from __future__ import annotations

import os

from . import cleanup

FOLDER = 0  # The stamp of a folder, which goes if it is empty.


def stamp(found: os.stat_result) -> int:
    """It changes with any write. The time of that alone would not: `mv` and `cp -p` keep it."""
    return (found.st_ino << 128) + (found.st_ctime_ns << 64) + found.st_mtime_ns


def clear(folder: str, shipped: dict[bytes, int]) -> bool:
    """Remove the shipped files that have kept their stamps, and the folder if empty.

    A folder comes before its contents in `shipped`. Returns whether the whole is gone.
    """
    top = os.fsencode(folder)
    real_top = os.path.realpath(top)
    # A rank may have moved a folder away and left a link. What is in there is its own now.
    moved = {
        name
        for name in shipped
        if shipped[name] == FOLDER
        and os.path.realpath(os.path.join(top, name)) != os.path.join(real_top, name)
    }
    for name in reversed(shipped):
        if name in moved or os.path.dirname(name) in moved:
            continue
        path = os.path.join(top, name)
        try:
            if shipped[name] == FOLDER:
                cleanup.remove(os.path.join(os.fsdecode(path), "__pycache__"))
                os.rmdir(path)
            elif stamp(os.lstat(path)) == shipped[name]:
                os.unlink(path)
        except OSError:
            pass
    cleanup.remove(os.path.join(folder, "__pycache__"))
    try:
        os.rmdir(folder)
    except OSError:
        return not os.path.isdir(folder)
    return True
