"""The end of the folder that holds a job's shipped files. Ranks may have written results there."""

from __future__ import annotations

import os

from . import cleanup


def clear(folder: str, shipped: dict[str, int]) -> bool:
    """Remove the shipped files that have kept their times of change, and the folder if empty.

    Returns whether the folder is gone.
    """
    for name, changed in shipped.items():
        path = os.path.join(folder, name)
        try:
            if os.lstat(path).st_mtime_ns == changed:
                os.unlink(path)
        except OSError:
            pass
    cleanup.remove(os.path.join(folder, "__pycache__"))
    try:
        os.rmdir(folder)
    except OSError:
        return not os.path.isdir(folder)
    return True
