"""Files that came with a job (--ship), for nodes that do not share the caller's file system."""

import os
import shutil
import tempfile

from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import App, ShippedFile


def unpack(files: list[ShippedFile]) -> str:
    """Write the files to a new folder, which the shepherd removes when the job ends."""
    folder = ""
    try:
        folder = tempfile.mkdtemp(prefix="pyrun-ship-")
        for file in files:
            path = os.path.join(folder, os.path.basename(file.name))
            with open(path, "xb") as copy:
                copy.write(file.data)
            os.chmod(path, file.mode & 0o777)
    except OSError as error:
        remove(folder)
        raise PyrunError(
            f"Cannot write the shipped files to {tempfile.gettempdir()}: {error.strerror}.",
            "Make room there, or set TMPDIR on that host.",
        ) from None
    return folder


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def use_copies(app: App, files: list[ShippedFile], folder: str) -> App:
    """The app, with the copies in place of the files that its command line names.

    It keeps its directory if this host has it: what ranks wrote into ours would be lost.
    """
    copies = {file.path: os.path.join(folder, file.name) for file in files}
    argv = [copies.get(os.path.normpath(os.path.join(app.cwd, word)), word) for word in app.argv]
    return app.replace(
        argv=argv,
        cwd=app.cwd if os.path.isdir(app.cwd) else folder,
        env=app.env | {"PYRUN_SHIPPED": folder},
    )
