"""Removing the files that MPI libraries leave in shared memory when their ranks are killed."""

import os


def remove_all(start: str) -> None:
    """Remove each file or folder whose path starts like this, as far as we may."""
    folder, prefix = os.path.split(start)
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for path in [os.path.join(folder, name) for name in names if name.startswith(prefix)]:
        remove(path)


def remove(path: str) -> None:
    """As shutil.rmtree, which takes longer to import than a job takes to end."""
    try:
        if os.path.isdir(path) and not os.path.islink(path):
            # Anybody can make a folder here, and swap it for a link while we are in it.
            if os.lstat(path).st_uid == os.geteuid():
                remove_all(path + "/")
                os.rmdir(path)
        else:
            os.unlink(path)
    except OSError:
        pass
