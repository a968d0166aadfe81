"""Container images that are built here, and the words that run a program in one.

An image has both MPI wheels under /opt, where this machine has neither, a shell, and the program of
mpi_checks.c as /opt/mpich/checks and /opt/openmpi/checks.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .kept import kept
from .mpi import Mpi
from .mpi_checks import CHECKS
from .needs import need, need_program

_RECIPE = Path(__file__).read_text(), CHECKS.read_text()
_MOUNT_POINTS = ("dev", "etc", "proc", "sys", "tmp", "var/tmp", "run", "root", "home")


def image_folder():
    libraries = Mpi("mpich"), Mpi("openmpi")
    stamps = [(each.prefix / ".installed").stat().st_mtime for each in libraries]
    return kept("image", (_RECIPE, stamps), lambda root: _build(root, libraries))


def image_file():
    """The same as one file, for Apptainer."""
    folder, build = image_folder(), [need_program("apptainer"), "--silent", "build"]
    build += ["--mksquashfs-args", "-comp lz4"]
    return kept(
        "image.sif", str(folder), lambda path: subprocess.run([*build, path, folder], check=True)
    )


def checks(mpi):
    return f"/opt/{mpi.name}/checks"


def bwrap(*flags, root=None):
    """With `root`, in that folder in place of the image."""
    shared = ["--dev-bind", "/dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"]
    command = [need_program("bwrap"), "--ro-bind", root or image_folder(), "/", *shared]
    command += flags if root == "/" else ["--tmpfs", "/tmp", *flags]
    tried = subprocess.run([*map(str, command), "/bin/sh", "-c", ":"], capture_output=True)
    need(tried.returncode == 0, f"bubblewrap does not run here: {tried.stderr.decode()}")
    return command


def apptainer(*flags):
    """Without privileges, as sites now install it: each rank gets a user namespace."""
    need(os.access("/dev/fuse", os.W_OK), "this user may not mount an image")
    return [need_program("apptainer"), "--silent", "exec", "--userns", *flags, image_file()]


def closing_runtime(folder):
    """A stand-in for podman, which needs cgroups: it closes descriptors, and calls bubblewrap."""
    # Without root each rank has its own user namespace, where UCX cannot open another's files.
    words = list(map(str, bwrap("--setenv", "UCX_POSIX_USE_PROC_LINK", "n")))
    code = f"import subprocess, sys; sys.exit(subprocess.call({words} + sys.argv[2:]))"
    path = folder / "podman"
    path.write_text(f"#!{sys.executable} -IS\n{code}\n")
    path.chmod(0o755)
    return [path, "run"]


def add_programs(root, *programs):
    """Copy programs or libraries of this machine's into an image, and all that they load."""
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {*map(str, programs), *re.findall(r"(/\S+) \(0x", listed)}:
        if not path.startswith(str(root)):
            _add_file(root, Path(path))


def _add_file(root, path):
    """A link stays a link: the loader knows a library by one name, and the kernel by the other."""
    real, named = path.resolve(), root / path.relative_to("/")
    if not (copy := root / real.relative_to("/")).exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(real, copy)
    if not os.path.lexists(named):
        named.parent.mkdir(parents=True, exist_ok=True)
        named.symlink_to(real)


def _build(root, libraries):
    for name in _MOUNT_POINTS:
        (root / name).mkdir(parents=True)
    for name in "passwd", "group", "hosts", "resolv.conf":
        (root / "etc" / name).touch()
    add_programs(root, "/bin/sh", "/usr/bin/env")
    for mpi in libraries:
        prefix = root / "opt" / mpi.name
        for part in "lib", "share", "etc":
            if (mpi.prefix / part).exists():
                skipped = shutil.ignore_patterns("python3*")
                shutil.copytree(mpi.prefix / part, prefix / part, ignore=skipped)
        [library] = (prefix / "lib").glob("libmpi.so.*")
        gcc = [need_program("gcc"), f"-I{mpi.prefix}/include", CHECKS, library]
        subprocess.run(
            [*gcc, f"-Wl,-rpath,/opt/{mpi.name}/lib", "-o", prefix / "checks"], check=True
        )
        add_programs(root, *(prefix / "lib").rglob("*.so*"))
