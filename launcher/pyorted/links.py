"""`pyorted links`: pyrun under the names by which other tools call a launcher."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import click

from pyrun.client.request import absolute
from pyrun.launcher.pyorted.display import cell, show
from pyrun.protocol.errors import AlreadyExistsError, NotFoundError, UsageError

NAMES = ("mpirun", "mpiexec", "torchrun")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(readable=False, path_type=Path))
def links(folder: Path) -> None:
    """Make mpirun, mpiexec and torchrun in DIR, as links to pyrun, for tools that call these.

    \b
    Example:
      pyorted links ~/pyrun-links
      PATH=~/pyrun-links:$PATH pytest

    DIR is made if need be. Links to another pyrun are renewed. If any other file has one of the
    names, nothing is changed. To undo it, delete the links.
    """
    folder, pyrun = Path(absolute(str(folder), {})), _pyrun_command()
    paths = [folder / name for name in NAMES]
    try:
        if taken := [path.name for path in paths if os.path.lexists(path) and not _is_ours(path)]:
            raise AlreadyExistsError(
                f"{folder} has its own {', '.join(taken)}, which pyorted will not replace.",
                "Name a new folder, and put that first on your PATH.",
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            # Running jobs may be calling one that is right already.
            if not (path.is_symlink() and path.readlink() == pyrun):
                path.unlink(missing_ok=True)
                path.symlink_to(pyrun)
    except OSError as error:
        cause = "It is not a folder" if os.path.isfile(folder) else error.strerror
        raise UsageError(
            f"Cannot make links in {folder}: {cause}.", "Name a folder that you may write to."
        ) from None
    show(cell(f"{', '.join(NAMES)} in {folder} now run {pyrun}."))
    if not all(_is_found(path) for path in paths):
        line = f'export PATH={shlex.quote(str(folder))}:"$PATH"'
        show("For tools to find them first:", f"  {cell(line)}")


def _pyrun_command() -> Path:
    """That of our own installation, which need not be the first on the PATH."""
    pyrun = Path(sys.argv[0]).resolve().with_name("pyrun")
    if not (pyrun.is_file() and os.access(pyrun, os.X_OK)):
        raise NotFoundError(
            f"There is no pyrun command in {pyrun.parent}, beside pyorted.",
            "Install pyrun-orte again.",
        )
    return pyrun


def _is_ours(path: Path) -> bool:
    return path.is_symlink() and path.readlink().name == "pyrun"


def _is_found(link: Path) -> bool:
    found = shutil.which(link.name)
    return found is not None and os.path.samefile(found, link)
