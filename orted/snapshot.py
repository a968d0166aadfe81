"""A resident daemon's private copy of pyrun's code, so that the installed one may change under it.

A daemon imports its services at first use, and starts shepherds, PMIx hosts, warm processes and
ranks' hooks from files. After `take`, all of these come from the copy.
"""

import os
import sys

from pyrun.orted.inside import cleanup

_PACKAGES = ("pyrun.mappers", "pyrun.orted", "pyrun.protocol")
# Waits in the background for the end of its input, which comes however the daemon dies.
_REMOVER = """trap '' HUP INT QUIT TERM USR1 USR2; cd /; exec 3<&0
(read -r _ <&3; command -p rm -rf -- "$1") &"""

wanted = False  # Whether this daemon is resident, and so are those that it starts.
_folder = ""


def take() -> None:
    """Call it before the daemon's imports, which work out paths from those of loaded modules."""
    global wanted, _folder
    wanted = True
    given = os.environ.get("TMPDIR", "")
    usable = os.path.isabs(given) and ":" not in given  # The hook's folder goes on PYTHONPATH.
    for parent in [given, "/tmp"] if usable else ["/tmp"]:
        folder = os.path.join(os.path.normpath(parent), f"pyrun-code-{os.urandom(8).hex()}")
        try:
            os.mkdir(folder, 0o700)
            copies = _copy_packages(folder)
        except OSError as error:
            cleanup.remove(folder)
            reason = error.strerror
        else:
            _folder = folder
            _redirect_imports(copies)
            _guard(folder)
            return
    print(
        f"pyorted: Cannot copy pyrun's code to /tmp: {reason}. "
        "Stop this universe before you upgrade pyrun, or start it with another TMPDIR.",
        file=sys.stderr,
    )


def python_path() -> list[str]:
    """The sys.path with which another process on this host runs the same code as this one."""
    return [_folder, *sys.path] if _folder else sys.path


def remove() -> None:
    if _folder:
        cleanup.remove(_folder)


def _copy_packages(folder: str) -> dict[str, str]:
    """Returns each package's new folder by its old one. In a checkout they lie apart."""
    os.mkdir(f"{folder}/pyrun")
    open(f"{folder}/pyrun/__init__.py", "x").close()
    copies = {}
    for name in _PACKAGES:
        __import__(name)
        [source] = sys.modules[name].__path__
        copies[source] = f"{folder}/{name.replace('.', '/')}"
        _copy_tree(source, copies[source])
    return copies


def _copy_tree(source: str, target: str) -> None:
    """Not shutil's, which is slow to import, and keeps the modes of a read-only installation."""
    os.mkdir(target)
    for entry in list(os.scandir(source)):
        copy = f"{target}/{entry.name}"
        if entry.is_dir():
            _copy_tree(entry.path, copy)
        elif entry.name.endswith((".py", ".pyc")):
            with open(entry, "rb", buffering=0) as old, open(copy, "xb") as new:
                changed = os.fstat(old.fileno()).st_mtime_ns
                new.write(old.read())
            os.utime(copy, ns=(changed, changed))  # Or its bytecode would count as stale.


def _redirect_imports(copies: dict[str, str]) -> None:
    for module in list(sys.modules.values()):
        path = getattr(module, "__file__", None) or ""
        for source, copy in copies.items():
            if path.startswith(source + "/"):
                module.__file__ = copy + path.removeprefix(source)
                if hasattr(module, "__path__"):
                    module.__path__ = [os.path.dirname(module.__file__)]


def _guard(folder: str) -> None:
    """Keep the folder for as long as we live, and no longer. Both descriptors stay open."""
    import fcntl

    null = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
    reader, _writer = os.pipe()
    try:
        argv = ["/bin/sh", "-c", _REMOVER, "pyrun-cleanup", folder]
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0), *null]
        os.waitpid(os.posix_spawn(argv[0], argv, os.environ, file_actions=actions, setpgroup=0), 0)
    except OSError:
        pass  # SIGCHLD is ignored; or there is no shell, and a crash leaves the folder behind.
    os.close(reader)
    try:
        # systemd-tmpfiles deletes old files in /tmp, unless their folder is locked.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError:
        pass
