"""The keywords of the Python API, and the request that they come to.

Each is checked here: a head hangs up on a request with a wrong field, and so ends its sender's
other jobs.
"""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from pyrun.client.arguments import integer, path, text
from pyrun.client.request import build_app, build_job
from pyrun.client.settings import MAX_NUMBER, comma_list, read_warning, to_seconds
from pyrun.mappers.request import AppPlacementOptions, PlacementOptions, read_placement
from pyrun.mappers.slurm_step import is_task
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import STDIN_NONE, JobSpec
from pyrun.protocol.placement import Placement

Path = str | os.PathLike[str]
Command = Sequence[str | bytes | os.PathLike[str]]

_decoded: tuple[dict[Any, Any], dict[str, str]] = {}, {}


class HostKeywords(TypedDict, total=False):
    hosts: str | Sequence[str] | None
    hostfile: Path | None
    allocation: str | None


class DaemonKeywords(TypedDict, total=False):
    launcher: str | None
    ssh_command: str | Sequence[str] | None
    ssh_args: str | Sequence[str] | None
    remote_python: Path | Sequence[str] | None
    interface: str | Sequence[str] | None
    port_range: str | tuple[int, int] | None
    fanout: int | None
    start_timeout: float | None
    heartbeat_timeout: float | None


class UniverseKeywords(HostKeywords, DaemonKeywords, total=False):
    pass


class JobKeywords(HostKeywords, total=False):
    np: int | None
    per_node: int | str | None
    nnodes: int | None
    map_by: str | None
    rank_by: str | None
    bind_to: str | None
    cpus_per_rank: int | None
    gpus_per_rank: int | None
    gpus_per_node: int | None
    cpu_list: str | Sequence[int] | None
    rankfile: Path | None
    use_hwthreads: bool
    oversubscribe: bool | None
    mem_bind: str | None
    defaults: str | None
    mapper: str | None

    cwd: Path | None
    env: Mapping[str, str] | None
    inherit_env: bool | Iterable[str]
    no_env: str | Iterable[str]
    python: Path | None
    preload: str | Iterable[str]
    ship: Path | Iterable[Path]
    fetch: Path | Iterable[Path]
    fetch_limit: int | str | None
    name: str
    name_server: Path | None
    master_addr: str | None
    master_port: int | None
    pmix_library: Path | None
    pmi_port: bool
    output_pty: bool | None

    timeout: float | None
    stall_timeout: float | None
    grace: float
    warn_signal: str | None
    keep_going: bool
    max_restarts: int
    attach_timeout: float
    backtrace: bool
    wrap: str | Iterable[str]


class ProgramKeywords(JobKeywords, total=False):
    input: str | bytes | None
    capture_output: bool
    check: bool


class RunKeywords(ProgramKeywords, DaemonKeywords, total=False):
    pass


class CallKeywords(JobKeywords, DaemonKeywords, total=False):
    pass


def checked(keywords: Mapping[str, Any], kind: Any, *also: str) -> dict[str, Any]:
    """The keywords that are not None, once all are known to be of this kind."""
    for name in keywords.keys() - kind.__optional_keys__ - set(also):
        if name in DaemonKeywords.__optional_keys__:
            raise UsageError(
                f"{name}= says how to start daemons, but this universe's are running.",
                "Give it to Universe(), or to 'pyorted start'.",
            )
        import difflib

        nearest = difflib.get_close_matches(name, [*kind.__optional_keys__, *also], n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "Pass a function's own with partial()."
        raise TypeError(f"Unexpected keyword argument {name!r}. {hint}")
    return {name: value for name, value in keywords.items() if value is not None}


def job_spec(
    argv: list[str], given: Mapping[str, Any], python: Sequence[str] | None, *, in_universe: bool
) -> JobSpec:
    """The request for one program. `python` runs a script.py, unless the keywords name another."""
    environ, python = _environment(), python or [sys.executable]
    inherit, ship = given.get("inherit_env", True), given.get("ship", ())
    module = argv[:1] == ["-m"]
    if not isinstance(env := given.get("env", {}), Mapping):
        raise UsageError(f"env cannot be {env!r:.80}.", 'Give a dict, such as {"NAME": "value"}.')
    app = build_app(
        argv[module:],
        environ,
        cwd=path("directory", given.get("cwd", "")),
        env={
            text("variable's name", name): path(f"variable {name}", value)
            for name, value in env.items()
        },
        inherit=None if inherit is True else _names("variable", inherit or ()),
        module=module,
        python=[path("interpreter", given["python"])] if "python" in given else python,
    )
    port, timeout = given.get("master_port"), _seconds("timeout", given.get("timeout", 0)) or None
    spec = build_job(
        [app],
        placement(given, environ, in_universe=in_universe),
        environ,
        stdin=0 if "input" in given else STDIN_NONE,
        output_pty=bool(given["output_pty"]) if "output_pty" in given else None,
        timeout=timeout,
        warning=read_warning("warn_signal", text("warning", given.get("warn_signal", "")), timeout),
        stall_timeout=_seconds("stall_timeout", given.get("stall_timeout", 0)) or None,
        grace=_seconds("grace", given.get("grace", JobSpec.grace)),
        keep_going=bool(given.get("keep_going")),
        max_restarts=integer("number of restarts", given.get("max_restarts", 0), 0, MAX_NUMBER),
        no_env=_names("family of variables", given.get("no_env", ())),
        master_addr=text("master address", given.get("master_addr", "")) or None,
        master_port=None if port is None else integer("master port", port),
        pmix_library=path("PMIx library", given.get("pmix_library", "")),
        pmi_port=bool(given.get("pmi_port")),
        name_server=path("name server's file", given.get("name_server", "")),
        preload=_names("module to preload", given.get("preload", ())),
        ship=[path("file to ship", each) for each in _one_or_more(ship)],
        fetch=[path("pattern to fetch", glob) for glob in _one_or_more(given.get("fetch", ()))],
        fetch_limit=given.get("fetch_limit"),
        name=text("job's name", given.get("name", "")),
        want_ranks=True,
    )
    if "attach_timeout" in given:
        spec = spec.replace(attach_timeout=_seconds("attach_timeout", given["attach_timeout"]))
    if given.get("wrap") or given.get("backtrace"):
        from pyrun.client.wraps import with_wraps

        wraps = [text("wrapper", each) for each in _one_or_more(given.get("wrap") or ())]
        spec = with_wraps(spec, wraps, bool(given.get("backtrace")))
    return spec


def placement(given: Mapping[str, Any], environ: Mapping[str, str], in_universe: bool) -> Placement:
    """In a step of several tasks, each may make this call. The first has the step's nodes."""
    task = environ.get("SLURM_PROCID", "0")
    if task != "0" and is_task(environ) and not in_universe and "allocation" not in given:
        if given.get("nnodes", 1) != 1:
            raise UsageError(
                f"This is task {task} of a Slurm step, and each task would run the whole job.",
                "Start the program without srun, or make this call in its first task only.",
            )
        if not given.keys() & {"hosts", "hostfile", "rankfile"}:
            given = {**given, "allocation": "none"}
    return read_placement(*_placement_options(given), environ, in_universe=in_universe)


def _placement_options(
    given: Mapping[str, Any],
) -> tuple[PlacementOptions, list[AppPlacementOptions]]:
    options = {name: given[name] for name in PlacementOptions._fields if name in given}
    for name, value in options.items():
        if name in ("use_hwthreads", "oversubscribe"):
            options[name] = bool(value)
        elif name in ("nnodes", "cpus_per_rank", "gpus_per_rank", "gpus_per_node", "per_node"):
            word = name == "per_node" and isinstance(value, str)
            options[name] = value if word else integer(f"count {name}", value, 1, MAX_NUMBER)
        elif name == "cpu_list":
            options[name] = value if isinstance(value, str) else list(_one_or_more(value))
        else:
            options[name] = path(f"keyword {name}", value)
    count = integer("count np", given["np"], 1, MAX_NUMBER) if "np" in given else None
    hosts = [text("host", host) for host in _one_or_more(given.get("hosts", ()))]
    if "hosts" in given and not hosts:
        raise UsageError("The list of hosts is empty.", "Name some, or leave hosts= out.")
    hostfile = path("host file", given["hostfile"]) if "hostfile" in given else None
    return PlacementOptions(**options), [AppPlacementOptions(count, hosts or None, hostfile)]


def _environment() -> dict[str, str]:
    """A copy of os.environ, not to be changed. It is decoded anew only when it has changed.

    With 200 variables, decoding them for each of many short jobs adds a tenth to their cost.
    """
    global _decoded
    raw, decoded = _decoded
    if (now := getattr(os.environ, "_data", os.environ)) != raw:
        raw = dict(now)
        decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in raw.items()}
        _decoded = raw, decoded
    return decoded


def _names(what: str, value: Any) -> list[str]:
    return comma_list([text(what, name) for name in _one_or_more(value)]) if value else []


def _one_or_more(value: Any) -> Iterable[Any]:
    return [value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else value


def _seconds(name: str, value: Any) -> float:
    try:
        return to_seconds(value)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} cannot be {value!r:.80}.", "Give a time in seconds.") from None
