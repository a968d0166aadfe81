"""Files that came with a job (--ship), for nodes that do not share the caller's file system."""

import hashlib
import itertools
import os
import stat
import tempfile
import time

from pyrun.orted.inside import cleanup, scratch
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import App, ShippedFile
from pyrun.protocol.tree import Launch

Unpacked = tuple[str, dict[str, int]]  # The folder, and each file's time of change.


def unpack(files: list[ShippedFile], launch: Launch | None = None, node: str = "") -> Unpacked:
    """Write the files to the job's folder, which the shepherd clears when the attempt ends.

    With no launch, as for --check, the folder is a new one.
    """
    folder, path = "", ""
    shipped: dict[str, int] = {}
    earlier = int(time.time()) - 2  # So that any write shows, however coarse the clock.
    try:
        folder = _folder_for(launch, node) if launch else tempfile.mkdtemp(prefix="pyrun-ship-")
        for file in files:
            name = os.path.basename(file.name)
            if launch and launch.attempt and os.path.lexists(os.path.join(folder, name)):
                continue  # An earlier attempt has changed it, so it is a result.
            with open(path := os.path.join(folder, name), "xb") as copy:
                copy.write(file.data)
            os.chmod(path, file.mode & 0o777)
            os.utime(path, (earlier, earlier))
            shipped[name] = os.stat(path).st_mtime_ns
    except OSError as error:
        if folder:
            cleanup.remove(path)
            scratch.clear(folder, shipped)
        raise PyrunError(
            f"Cannot write the shipped files to {tempfile.gettempdir()}: {error.strerror}.",
            "Make room there, or set TMPDIR on that host.",
        ) from None
    return folder, shipped


def _folder_for(launch: Launch, node: str) -> str:
    """The first of a series of names that is free, or that an earlier attempt has made.

    They come from the universe's secret, so nobody else can tell the next. That admits to PMIx, so
    they must not give it away. Each node has its own names: nodes may share a TMPDIR, and one that
    is clearing up must not meet the files of one that starts late.
    """
    secret = launch.name.rpartition("-")[0]  # The rest differs between attempts.
    owner = secret, launch.job, node
    turns = itertools.count()
    while True:
        digest = hashlib.blake2s(ascii((owner, next(turns))).encode(), digest_size=8).hexdigest()
        folder = os.path.join(tempfile.gettempdir(), f"pyrun-ship-{digest}")
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            if not (launch.attempt and _is_our_folder(folder)):
                continue
            os.chmod(folder, 0o700)
        return folder


def _is_our_folder(path: str) -> bool:
    """An empty one is removed between attempts, and anybody who has seen its name may take it."""
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def use_copies(app: App, files: list[ShippedFile], folder: str) -> App:
    """The app, with the copies in place of the files that its command line names.

    It keeps its directory if this host has it, so that results land where the user looks.
    """
    copies = {file.path: os.path.join(folder, file.name) for file in files}
    argv = [copies.get(os.path.normpath(os.path.join(app.cwd, word)), word) for word in app.argv]
    return app.replace(
        argv=argv,
        cwd=app.cwd if os.path.isdir(app.cwd) else folder,
        env=app.env | {"PYRUN_SHIPPED": folder},
    )
