"""Files that came with a job (--ship), for nodes that do not share the caller's file system."""

import os
import tempfile
import time
import zlib

from pyrun.orted.inside import cleanup
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import App, ShippedFile

Unpacked = tuple[str, dict[str, int]]  # The folder, and each file's time of change.


def unpack(files: list[ShippedFile], launch_name: str) -> Unpacked:
    """Write the files to a new folder, which the shepherd clears when the job ends.

    The launch's name admits to PMIx, so the folder's must not give it away.
    """
    folder, shipped = "", {}
    earlier = int(time.time()) - 2  # So that any write shows, however coarse the clock.
    try:
        folder = _make_folder(f"pyrun-ship-{zlib.crc32(launch_name.encode()):08x}")
        for file in files:
            name = os.path.basename(file.name)
            with open(path := os.path.join(folder, name), "xb") as copy:
                copy.write(file.data)
            os.chmod(path, file.mode & 0o777)
            os.utime(path, (earlier, earlier))
            shipped[name] = os.stat(path).st_mtime_ns
    except OSError as error:
        if folder:
            cleanup.remove(folder)
        raise PyrunError(
            f"Cannot write the shipped files to {tempfile.gettempdir()}: {error.strerror}.",
            "Make room there, or set TMPDIR on that host.",
        ) from None
    return folder, shipped


def _make_folder(name: str) -> str:
    """By the same name on each host if it can be, so that one line says where results are."""
    try:
        os.mkdir(folder := os.path.join(tempfile.gettempdir(), name), 0o700)
    except FileExistsError:
        return tempfile.mkdtemp(prefix=f"{name}-")
    return folder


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
