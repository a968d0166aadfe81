"""Builds the request for a job, for the command and the Python API alike.

All that depends on the caller is read here, once: its variables, directory, umask, limits and
files. The head gets only values.
"""

import os
import resource
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyrun.mappers.request import with_gpu_lists
from pyrun.mappers.textfile import read_file
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import PRELOAD_NONE, SECRET_VARIABLE, App, JobSpec, portable
from pyrun.protocol.placement import Placement

MAX_CONTACT_FILE = 1 << 20
ENV_FAMILIES = ("ompi", "pmi", "pmix", "torch", "jax", "slurm", "omp")

_TOOL_RECORDS = ("pipx_metadata.json", "uv-receipt.toml")  # In the environments that these make.
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


def working_directory(environ: Mapping[str, str]) -> str:
    """The current directory, by the name the shell has for it, which other hosts know it by too."""
    logical = environ.get("PWD", "")
    try:
        if logical.startswith("/") and os.path.samefile(logical, "."):
            return logical
    except OSError:
        pass
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError(
            "The current directory no longer exists.", "Change to one that does."
        ) from None


def directory_if_any(environ: Mapping[str, str]) -> str:
    """The current directory, or "" if that has been removed."""
    try:
        return working_directory(environ)
    except UsageError:
        return ""


def absolute(path: str, environ: Mapping[str, str]) -> str:
    """A path for other processes. Its ".." stay, since they may follow symbolic links."""
    _refuse_nul([path], "A path")
    return path if path.startswith("/") else os.path.join(working_directory(environ), path)


def script_python(environ: Mapping[str, str]) -> str:
    """The Python for scripts: ours, unless pipx or `uv tool` keeps ours apart from the user's."""
    active = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX")
    isolated = any(os.path.exists(f"{sys.prefix}/{name}") for name in _TOOL_RECORDS)
    if active and isolated and os.access(f"{active}/bin/python", os.X_OK):
        return absolute(f"{active}/bin/python", environ)
    return sys.executable


def build_app(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    cwd: str | None = None,
    env: Mapping[str, str] = {},
    inherit: Iterable[str] | None = None,
    module: bool = False,
    as_is: bool = False,
    script: bool = False,
    python: Sequence[str] | None = None,
) -> App:
    """One program. A `module`, `script` or name.py is run by `python`, or by `script_python`."""
    if not argv or not argv[0]:
        raise UsageError("The program's name is empty.", "Name the program to run.")
    _refuse_nul(argv, "An argument")
    _refuse_nul([cwd or ""], "The directory's name")
    for name in env:
        if not name or "=" in name:
            raise UsageError(f"{name!r} cannot be a variable's name.", "Give NAME=VALUE.")

    directory = absolute(cwd, environ) if cwd else working_directory(environ)
    program, *args = argv
    interpreter = []
    if module:
        interpreter = [*(python or [script_python(environ)]), "-m"]
    elif script:
        interpreter = [*(python or [script_python(environ)])]
    elif program.endswith(".py") and not as_is:
        search_path = env.get("PATH", environ.get("PATH", ""))
        if runnable := _runnable_script(program, directory, search_path):
            program = runnable
        else:
            interpreter = [*(python or [script_python(environ)])]
    return App(
        [portable(word) for word in (*interpreter, program, *args)],
        portable(directory),
        _portable_variables(env),
        None if inherit is None else list(map(portable, inherit)),
        bool(interpreter),
    )


def build_job(
    apps: list[App],
    placement: Placement,
    environ: Mapping[str, str],
    *,
    no_env: Iterable[str] = (),
    ship: Sequence[str] = (),
    fetch: Sequence[str] = (),
    fetch_limit: int | str | None = None,
    name_server: str | None = None,
    preload: Iterable[str] = (),
    pmix_library: str | None = None,
    master_port: int | None = None,
    **fields: Any,
) -> JobSpec:
    """The whole request. `ship` and `name_server` are paths; `fields` are JobSpec's own."""
    no_env, preload = list(no_env), list(dict.fromkeys(preload))
    for family in no_env:
        if family not in ENV_FAMILIES:
            raise UsageError(
                f"There is no family of variables called {family!r}.",
                f"Choose from {', '.join(ENV_FAMILIES)}.",
            )
    for module in preload:
        if not all(map(str.isidentifier, module.split("."))):
            raise UsageError(
                f"{module!r} cannot be preloaded: it is not a module's name.",
                "Give names as you would import them, such as numpy,scipy.linalg.",
            )
    if PRELOAD_NONE in preload and len(preload) > 1:
        raise UsageError(
            f"Cannot preload {','.join(preload)}: {PRELOAD_NONE} turns preloading off.",
            f"Give {PRELOAD_NONE} alone, or leave it out.",
        )
    if master_port and not 0 < master_port < 65536:
        raise UsageError(f"{master_port} is not a port.", "Give a master port from 1 to 65535.")
    if pmix_library and "/" in pmix_library:
        pmix_library = absolute(pmix_library, environ)
    if ship or fetch or fetch_limit is not None:
        from pyrun.client.shipping import build_shipping

        here = directory_if_any(environ)
        fields["ship"], fields["shipping"] = build_shipping(ship, fetch, fetch_limit, here)
    return JobSpec(
        apps,
        with_gpu_lists(placement, environ, [app.env for app in apps]),
        _portable_variables(environ),
        os.uname().nodename,
        _umask(),
        {number: resource.getrlimit(number) for number in _LIMITS},
        no_env=no_env,
        master_port=master_port,
        pmix_library=portable(pmix_library) if pmix_library else None,
        name_server=(
            read_file(name_server, "name server's contact file", MAX_CONTACT_FILE)
            if name_server
            else None
        ),
        preload=preload,
        niceness=os.getpriority(os.PRIO_PROCESS, 0),
        cpus=sorted(os.sched_getaffinity(0)),
        **fields,
    )


def _runnable_script(program: str, directory: str, search_path: str) -> str | None:
    """How to name a script.py that says itself, in a #! line, what runs it."""
    folders = [""] if "/" in program else ["", *filter(None, search_path.split(":"))]
    for folder in folders:
        path = os.path.join(directory, folder, program)
        if not os.path.isfile(path):
            continue
        if not os.access(path, os.R_OK | os.X_OK):
            return None
        with open(path, "rb") as file:
            line = file.readline(256)
        # The kernel takes the \r of a file saved on Windows for part of the interpreter's name.
        if not line.startswith(b"#!") or line.endswith(b"\r\n"):
            return None
        return program if folder or "/" in program else f"./{program}"
    return None


def _portable_variables(variables: Mapping[str, str]) -> dict[str, str]:
    if SECRET_VARIABLE in variables:
        variables = {name: text for name, text in variables.items() if name != SECRET_VARIABLE}
    whole = "".join(variables) + "".join(variables.values())
    _refuse_nul([whole], "A variable")
    if whole.isascii():
        return dict(variables)
    return {portable(name): portable(value) for name, value in variables.items()}


def _refuse_nul(texts: Iterable[str], what: str) -> None:
    if any("\0" in text for text in texts):
        raise UsageError(
            f"{what} holds a NUL character, which no program can be given.", "Remove it."
        )


def _umask() -> int:
    # os.umask() can only read it by changing it, under the feet of the caller's other threads.
    with open("/proc/self/status", "rb", buffering=0) as file:
        told = file.read(256).partition(b"\nUmask:")[2].split(None, 1)
    if told:
        return int(told[0], 8)
    # gVisor and kernels before 4.7 do not tell. A file made meanwhile is at least not too open.
    os.umask(umask := os.umask(0o077))
    return umask
