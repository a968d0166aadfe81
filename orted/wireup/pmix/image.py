"""Takes libpmix out of a rank's container, and then becomes the process that hosts it (host.py).

The host's Python cannot run inside the image, so the library comes out, with all that it needs. It
is copied: an image's mount goes when its rank ends, and what is mapped from there would crash the
server under the other ranks. The host removes the copy once it has loaded it.

An image may have a newer glibc than this machine. Then the host runs on the image's loader and C
library, which serve older programs too.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from pyrun.orted.inside import cleanup
from pyrun.orted.system.libraries import needed_by
from pyrun.orted.wireup.pmix.discovery import mapped_files
from pyrun.protocol.errors import PyrunError

_LOADER = re.compile(r"ld-linux.*|ld64\.so.*|ld-[\d.]+so")
# These come from one build of glibc, or not at all. Python may need any, whatever libpmix does.
_GLIBC = (
    *("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"),
    *("libresolv.so.2", "libanl.so.1"),
)
_LIBC = re.compile(r"libc(\.so\.6|-[\d.]+so)")
_GLIBC_RELEASE = re.compile(rb"release version (\d+)\.(\d+)")
_PLUGIN = re.compile(r"(pmix_)?mca_\w+\.so")


class Image:
    """The files of a container, as one of its processes sees them."""

    def __init__(self, pid: int) -> None:
        self._root = f"/proc/{pid}/root"
        self._below = os.readlink(self._root).rstrip("/")  # After chroot, its maps begin so.
        self.mapped = sorted(map(self.path_of, mapped_files(pid)))

    def path_of(self, mapped: str) -> str:
        return self._root + mapped.removeprefix(self._below)

    def named(self, pattern: re.Pattern[str]) -> list[str]:
        return [path for path in self.mapped if pattern.fullmatch(os.path.basename(path))]

    def find(self, name: str) -> str | None:
        """The file that the loader found for this name: what is mapped is its link's target."""
        folders = dict.fromkeys(map(os.path.dirname, self.mapped))
        found = [path for each in folders if (path := self._follow(f"{each}/{name}"))]
        same_start = (path for path in self.mapped if os.path.basename(path).startswith(name + "."))
        return next((path for path in found if path in self.mapped), None) or next(
            same_start, found[0] if found else None
        )

    def _follow(self, path: str) -> str | None:
        """The kernel would follow an absolute link out of the image."""
        for _ in range(8):
            if not os.path.islink(path):
                return path if os.path.isfile(path) else None
            target = os.readlink(path)
            inside = os.path.join(os.path.dirname(path).removeprefix(self._root) or "/", target)
            path = self._root + os.path.normpath(inside)
        return None


def copy_out(image: Image, library: str, folder: str) -> None:
    """Fill `folder`: the library and those that it needs, `plugins/`, and perhaps `loader`."""
    libc = image.named(_LIBC)
    if not libc:
        raise PyrunError("The image is not built on glibc, so its library cannot run outside it.")
    files = {os.path.basename(library): image.path_of(library)}
    files |= {f"plugins/{os.path.basename(path)}": path for path in _plugins(image)}
    waiting = list(files.values())
    for path in waiting:
        for name in needed_by(path):
            of_glibc = name in _GLIBC or _LOADER.fullmatch(name)
            if not of_glibc and name not in files and (found := image.find(name)):
                files[name] = found
                waiting.append(found)
    if _release_of(libc[0]) > _own_release():
        files |= {name: found for name in _GLIBC if (found := image.find(name))}
        files["loader"] = image.named(_LOADER)[0]
    os.mkdir(folder, 0o700)
    os.mkdir(f"{folder}/plugins")
    for name, path in files.items():
        with open(path, "rb") as source, open(f"{folder}/{name}", "xb") as copy:
            while piece := source.read(1 << 20):
                copy.write(piece)
            os.fchmod(copy.fileno(), 0o700)


def _plugins(image: Image) -> Iterator[str]:
    """All in the folders from which the rank has any: a server needs more than a client."""
    for folder in dict.fromkeys(map(os.path.dirname, image.named(_PLUGIN))):
        if os.path.basename(folder) == "pmix":
            yield from (
                f"{folder}/{name}" for name in filter(_PLUGIN.fullmatch, os.listdir(folder))
            )


def _release_of(libc: str) -> list[int]:
    with open(libc, "rb") as file:
        release = _GLIBC_RELEASE.search(file.read())
    return list(map(int, release.groups())) if release else []


def _own_release() -> list[int]:
    return list(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]))


def _copy_as_insider(pid: int, library: str, folder: str) -> None:
    """An image that is mounted by FUSE lets nobody in from outside its user namespace. As its
    owner we may enter that, but there is no way back: so this is for a child process."""
    try:
        with suppress(OSError), open(f"/proc/{pid}/ns/user", "rb") as namespace:
            ctypes.CDLL(None).setns(namespace.fileno(), 0)  # It fails if we are in there already.
        copy_out(Image(pid), library, folder)
    except OSError as error:
        sys.exit(f"It cannot be copied out of the container to {folder}: {error.strerror}.")
    except PyrunError as error:
        sys.exit(error.message)


def main(pid: int, library: str, folder: str, arguments: list[str]) -> None:
    """`arguments` are those for the host's Python."""
    if not (child := os.fork()):
        _copy_as_insider(pid, library, folder)
        return
    if os.waitpid(child, 0)[1]:
        cleanup.remove(folder)
        return
    others = os.environ.get("LD_LIBRARY_PATH")
    env = os.environ | {"LD_LIBRARY_PATH": f"{folder}:{others}" if others else folder}
    # This machine may have another release's plug-ins at the path that is built in.
    env["PMIX_MCA_mca_base_component_path"] = f"{folder}/plugins"
    argv = [sys.executable, *arguments]
    if os.path.exists(loader := f"{folder}/loader"):
        # The loader would take $ORIGIN from a link, and Python its virtual environment from that.
        argv = [loader, os.path.realpath(sys.executable), *arguments]
        env["PYTHONEXECUTABLE"] = sys.executable
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        sys.exit(f"The image's loader cannot run from {folder}: {error.strerror}.")
